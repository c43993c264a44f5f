"""Noticing the script's edits to a bucket's weights.

Note [Edits]
------------
An in-place edit raises a version counter, and `Edits` adds them up: the parameter's own, and that
of each alias that `.data` or `ds_tensor` has given out. That reads no weight.

NumPy, collectives and C++ write without a counter. Such a write lands in the parameter shard like
any other, and matters only where there is a second copy of the weights. There the contents are
compared:

| Second copy         | Compared                                                     |
|---------------------|--------------------------------------------------------------|
| Master weights      | With the weights, in the update's own pass                   |
| On the other tier   | By `checksum`, which needs no transfer                       |
| An unsharded bucket | With a snapshot, taken when the script first asks for `data` |

A parameter that has left its place in the bucket is found by its address; see Note [Outside the
bucket]. An edit that differs between ranks is refused by `check_same_edits`.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from zerocore.torch_internals import as_plain_tensors, version_witness
from zerocore.zero.plan import BucketPlan


class _Alias(NamedTuple):
    index_in_bucket: int
    tensor: weakref.ref[torch.Tensor]
    witness: torch.Tensor


@dataclass
class _Snapshot:
    octets: torch.Tensor | None  # None once `.data` has been set.
    aliases: list[weakref.ref[torch.Tensor]] = field(default_factory=list)


class Edits:
    """What has been done to one bucket's parameters on this rank; see Note [Edits]."""

    def __init__(self, plan: BucketPlan) -> None:
        self._parameters = [info.parameter for info in plan.infos]
        self._updates = [0] * len(plan.infos)
        self._writes = [0] * len(plan.infos)  # That neither a parameter nor a live alias counts.
        self._aliases: list[_Alias] = []
        self._snapshots: dict[int, _Snapshot] = {}
        self._agreed = self.counts()

    # Counters

    def versions(self) -> list[int]:
        """For each parameter, how often it was edited in place, itself or through a view."""
        with as_plain_tensors():
            return [p._version - n for p, n in zip(self._parameters, self._updates, strict=True)]

    def counts(self) -> list[int]:
        """The same, with the edits through `watch`ed aliases and those of `note_write`."""
        self._drop_dead_aliases()
        counts = [a + b for a, b in zip(self.versions(), self._writes, strict=True)]
        for alias in self._aliases:
            counts[alias.index_in_bucket] += alias.witness._version
        return counts

    def total(self) -> int:
        """A number that grows with each edit that is counted."""
        return sum(self.counts())

    def watch(self, index: int, alias: torch.Tensor) -> None:
        """Count the edits through a new alias, which has a version counter of its own."""
        if len(self._aliases) > 2 * len(self._parameters):
            self._drop_dead_aliases()
        self._aliases.append(_Alias(index, weakref.ref(alias), version_witness(alias)))

    def note_write(self, index: int) -> None:
        """Count a change that no version shows."""
        self._writes[index] += 1

    def note_update(self, indices: Sequence[int]) -> None:
        """Raise the versions of updated parameters, so that autograd refuses an older graph."""
        torch.autograd.graph.increment_version([self._parameters[index] for index in indices])
        for index in indices:
            self._updates[index] += 1
        self.note_agreement()

    def note_agreement(self) -> None:
        """All ranks have the same weights now."""
        self._agreed = self.counts()

    def since_agreement(self) -> list[int]:
        """The parameters that may differ between ranks."""
        return [index for index, count in enumerate(self.counts()) if count != self._agreed[index]]

    def _drop_dead_aliases(self) -> None:
        aliases, self._aliases = self._aliases, []
        for alias in aliases:
            if alias.tensor() is None:
                self._writes[alias.index_in_bucket] += alias.witness._version
            else:
                self._aliases.append(alias)

    # Snapshots of unsharded parameters, whose memory is dropped unless it is known to be edited

    @property
    def has_snapshots(self) -> bool:
        return bool(self._snapshots)

    def snapshot(self, index: int, alias: torch.Tensor | None = None) -> None:
        """Keep a parameter's bytes, since the script gets an alias with a counter of its own."""
        if index not in self._snapshots:
            self._snapshots[index] = _Snapshot(as_octets(self._parameters[index]).clone())
        if alias is not None:
            self._snapshots[index].aliases.append(weakref.ref(alias))

    def note_replacement(self, index: int) -> None:
        """The script has set an unsharded parameter's `.data`."""
        self._snapshots[index] = _Snapshot(None)

    def differs_from_snapshot(self, index: int) -> bool:
        """Also true while the script holds an alias. A comparison waits for the device."""
        if (before := self._snapshots.get(index)) is None:
            return False
        if before.octets is None or any(alias() is not None for alias in before.aliases):
            return True
        return not torch.equal(before.octets, as_octets(self._parameters[index]))

    def drop_snapshots(self) -> None:
        """The parameters have been resharded."""
        self._snapshots.clear()


def as_octets(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes, row-major."""
    with as_plain_tensors():
        return tensor.detach().contiguous().view(-1).view(torch.uint8)


def checksum(values: torch.Tensor) -> torch.Tensor:
    """The sum of a flat buffer's 64-bit words, in one pass and on its device."""
    octets = values.view(torch.uint8)
    whole_words = len(octets) // 8 * 8
    total = octets[:whole_words].view(torch.int64).sum()
    return total if whole_words == len(octets) else total + octets[whole_words:].sum()
