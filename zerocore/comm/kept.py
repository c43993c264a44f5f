"""Knowing whether an all-gather's output still equals the shards of all ranks.

Note [Kept outputs]
-------------------
A stage 3 bucket may keep an output for its next use, which then needs no collective. The engine's
own writes drop it on all ranks. A script can also write to one rank's shard, through `ds_tensor`,
in ways that no version counter shows. So a rank that has lent a shard says so in its messages, for
as long as the loan lives, and a pass begins with a round even if its first buckets are kept.

That round also compares what the ranks keep. If they differ none uses any, or a rank could enter a
collective of the model's own while a peer waits for an all-gather. What they keep also tells the
sequence of a window's first forward from that of the later ones.
"""

import weakref
from dataclasses import dataclass

import torch


@dataclass(eq=False)
class Kept:
    """An output. It counts for as long as its bucket holds this."""

    output: torch.Tensor
    epoch: int  # In which it was gathered.
    label: tuple[int, ...]  # The same on ranks that do the same.


class KeptOutputs:
    """Those of one order's buckets, on this rank; see Note [Kept outputs]."""

    def __init__(self) -> None:
        self.epoch = 0  # All ranks begin a new one to give up all that has been gathered.
        self.shared: weakref.WeakSet[Kept] = weakref.WeakSet()  # Those that took peers to gather.
        self.has_lent = False  # Whether a shard may have been written since the last message.
        self._loans: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_fresh(self, kept: Kept) -> bool:
        """Whether no rank is known to have written to a shard since it was gathered."""
        return kept.epoch == self.epoch and not self.has_lent

    def digest(self) -> int:
        """Of the fresh ones, or 0 if there are none."""
        labels = sorted(kept.label for kept in self.shared if kept.epoch == self.epoch)
        return hash(tuple(labels)) if labels else 0

    @property
    def has_loans(self) -> bool:
        """Whether the script holds some part of a shard."""
        return bool(self._loans)

    def note_loan(self, storage: torch.UntypedStorage) -> None:
        """The script gets a part of a shard, for as long as this storage object lives."""
        self._loans.add(storage)
        self.has_lent = True

    def take_loans(self) -> bool:
        """`has_lent`, for a message."""
        has_lent, self.has_lent = self.has_lent, self.has_loans
        return has_lent
