"""The script's edits to gradients, from when it makes them until they go into the shards.

Note [Pending edits]
--------------------
A peer may still be reading the gradient as it was before an edit. So each rank only lists its
edits, with its own part of their operands, and a read says how many of them it has seen. They are
applied before the next backward or the update, once the ranks have found their lists alike.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import xxhash

from zerocore.comm.channel import Channel
from zerocore.comm.encoding import encode
from zerocore.comm.world import Ranks
from zerocore.zero.disk.view import in_memory
from zerocore.zero.params import Fragment

# Equal operands may have been computed in different orders on different ranks.
_TOLERANCE = 1e-6


class Edit(NamedTuple):
    """`function(elements, *operands)` on a fragment. Without one, the gradient is dropped."""

    fragment: Fragment
    name: str
    function: Callable[..., object] | None = None
    operands: Sequence[Any] = ()
    checksums: Sequence[torch.Tensor] = ()  # Of the whole operands.


def checksum(operand: Any) -> torch.Tensor:
    """Two numbers that tell values apart: their sum, and that of their magnitudes."""
    if not isinstance(operand, torch.Tensor):
        operand = torch.tensor(complex(operand), dtype=torch.complex128, device="cpu")
    real = torch.view_as_real(operand.resolve_conj()) if operand.is_complex() else operand
    real = real if real.is_floating_point() else real.float()
    magnitude = torch.linalg.vector_norm(real, 1, dtype=torch.float64)
    return torch.stack([real.sum(dtype=torch.float64), magnitude])


class PendingEdits:
    """Those of the parameters that one set of ranks shares; see Note [Pending edits]."""

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self._indices: dict[Fragment, list[int]] = defaultdict(list)

    def add(
        self,
        fragment: Fragment,
        name: str,
        function: Callable[..., object] | None = None,
        operands: Sequence[Any] = (),
    ) -> None:
        """List an edit. Tensors among `operands` broadcast to the parameter's shape."""
        parts = [_own_part(fragment, each) if torch.is_tensor(each) else each for each in operands]
        values = [
            each for each in operands if isinstance(each, torch.Tensor | float | int | complex)
        ]
        self._indices[fragment].append(len(self.edits))
        self.edits.append(Edit(fragment, name, function, parts, list(map(checksum, values))))

    def add_made(self, fragment: Fragment, result: torch.Tensor) -> None:
        """List an edit that is in the shard already, by the checksum of its result."""
        self.edits.append(Edit(fragment, "in place", checksums=[result]))

    def is_edited_since(self, fragment: Fragment, count: int) -> bool:
        """Whether an edit after the first `count` is to this fragment."""
        return self._indices.get(fragment, [-1])[-1] >= count

    def value(self, fragment: Fragment, count: int, scale: float) -> torch.Tensor:
        """The fragment's gradient after the first `count` edits, unscaled. It may be the shard."""
        edits = [self.edits[index] for index in self._indices.get(fragment, ()) if index < count]
        value = in_memory(fragment.grad)
        value = value.to(fragment.bucket.plan.master_dtype, copy=bool(edits) or scale != 1)
        if scale != 1:
            value /= scale
        elements = torch.view_as_complex(value.view(-1, 2)) if _is_complex(fragment) else value
        for edit in edits:
            if edit.function is None:
                value.zero_()
            else:
                edit.function(elements, *(_beside(each, value) for each in edit.operands))
        return elements

    def apply(self, scale: float) -> None:
        """Put all edits into the shards."""
        for fragment, indices in self._indices.items():
            shard = fragment.bucket.grad_shard
            if self.edits[indices[-1]].function is None:
                shard.mark_unused(fragment.index)
                continue
            value = fragment.info.flatten(self.value(fragment, len(self.edits), scale))
            if scale != 1:  # Clamping must not hide that the loss scale is too high.
                value.mul_(scale).add_(fragment.grad * 0)
            shard.mark_used(fragment.index)
            fragment.grad.copy_(value)

    def summary(self) -> list[tuple[str, str, float, float]]:
        """Each edit's parameter, name and checksum. It waits for the device."""
        tensors = [each for edit in self.edits for each in edit.checksums]
        on_host: dict[int, list[float]] = {}
        for device in {each.device for each in tensors}:
            there = [each for each in tensors if each.device == device]
            on_host.update(zip(map(id, there), torch.stack(there).tolist(), strict=True))

        def total(edit: Edit, which: int) -> float:
            return sum(on_host[id(each)][which] for each in edit.checksums)

        return [(e.fragment.info.name, e.name, total(e, 0), total(e, 1)) for e in self.edits]


def find_disagreement(channel: Channel, call: str, edits: dict[Ranks, PendingEdits]) -> str | None:
    """Where ranks that share a parameter have edited it differently, in words. Collective."""
    summaries = {hash(ranks): each.summary() for ranks, each in edits.items() if len(ranks) > 1}
    digests = {key: xxhash.xxh3_64_intdigest(encode(each)) for key, each in summaries.items()}
    reports = [report for _, report in channel.exchange(call, digests).values]
    differing = {
        key
        for key in set().union(*reports)
        if len({report[key] for report in reports if key in report}) > 1
    }
    if not differing:
        return None
    firsts: dict[int, tuple[int, list[Any]]] = {}
    own = {key: summary for key, summary in summaries.items() if key in differing}
    for (rank, *_), report in channel.exchange(call, own).values:
        for key, summary in report.items():
            first, expected = firsts.setdefault(key, (rank, summary))
            for ours, theirs in zip_longest(expected, summary):
                if not _are_alike(ours, theirs):
                    return _describe((first, ours), (rank, theirs))
    return None


def _are_alike(first: Any, second: Any) -> bool:
    if first is None or second is None or first[:2] != second[:2]:
        return False
    if not math.isfinite(first[3]):  # The step will be skipped, unless the other's is finite.
        return not math.isfinite(second[3])
    return all(abs(first[i] - second[i]) <= _TOLERANCE * first[3] for i in (2, 3))


def _describe(*sides: tuple[int, Any]) -> str:
    (rank, edit), (other, theirs) = sorted(sides, key=lambda side: side[1] is None)
    if theirs is not None and theirs[:2] == edit[:2]:
        return f"Ranks {rank} and {other} edited the gradient of {edit[0]} with different values"
    return f"Rank {rank} edited the gradient of {edit[0]} ({edit[1]}), and rank {other} did not"


def _is_complex(fragment: Fragment) -> bool:
    return fragment.info.dtype.is_complex


def _own_part(fragment: Fragment, operand: torch.Tensor) -> torch.Tensor:
    if not operand.ndim:
        return operand.clone()
    width, elements = 1 + _is_complex(fragment), fragment.elements
    whole = operand.expand(fragment.info.shape).reshape(-1)
    return whole[elements.start // width : elements.stop // width].clone()


def _beside(operand: Any, elements: torch.Tensor) -> Any:
    """With offload the shard is on the host."""
    is_apart = torch.is_tensor(operand) and (operand.ndim or not operand.is_cpu)
    return operand.to(elements.device) if is_apart else operand
