"""Packing a bucket's gradients into the input of its reduce-scatter.

On the CPU a step's cost is its passes over memory. So a CPU rank leaves its own shard out of the
buffer, as the *unsent* range, and adds that to the sum straight from `.grad`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from zerocore.op_builder import Part, Probe, Unpacked, ops_for

# On the host a gradient this long is packed on arrival, while it is in cache. The next one can
# then have its memory.
_PACK_ON_ARRIVAL = 2**16


class Run(NamedTuple):
    """Some elements of a span, and where they start: in the unsent range, or in the buffer."""

    elements: slice
    start: int
    is_unsent: bool


def cut_around(span: range, unsent: range) -> list[Run]:
    """The parts of `span` before, in and after `unsent`, where it has any."""
    sides = [
        (0, unsent.start, 0),
        (unsent.start, unsent.stop, unsent.start),
        (unsent.stop, span.stop, len(unsent)),
    ]
    runs = []
    for side, (first, stop, shift) in enumerate(sides):
        first, stop = max(first, span.start), min(stop, span.stop)
        if first < stop:
            runs.append(Run(slice(first - span.start, stop - span.start), first - shift, side == 1))
    return runs


def are_replicas(shards: Sequence[range]) -> bool:
    """Whether several ranks each receive the whole bucket, as at stage 0."""
    return len(shards) > 1 and shards[0] == shards[1]


class GradientBuffer:
    """One bucket's gradients, from `pack` until `take`. Its padding holds arbitrary values.

    `spans` places each gradient in the bucket. `shards` has the range that each rank is to
    receive: they tile the bucket, or else each is all of it, which makes an all-reduce.
    """

    def __init__(
        self,
        spans: Sequence[range],
        shards: Sequence[range],
        dtype: torch.dtype,
        empty: Callable[[int, torch.dtype], torch.Tensor],
        unsent: range = range(0),
        on_host: bool = False,
    ) -> None:
        self.shards, self.dtype, self.unsent = shards, dtype, unsent
        self.bucket_numel = max(shard.stop for shard in shards)
        self.numel = self.bucket_numel - len(unsent)
        self.is_replicated = are_replicas(shards)
        self.is_in_rank_order = list(shards) == sorted(shards, key=lambda shard: shard.start)
        self.packed = 0  # A bit for each gradient that it has.
        self._spans, self._empty, self._on_host = spans, empty, on_host
        self._runs = [cut_around(span, unsent) for span in spans]
        self._flat: torch.Tensor | None = None
        self._unsent_part: Part | None = None

    @property
    def flat(self) -> torch.Tensor:
        """What is to be sent. It is allocated on first use."""
        if self._flat is None:
            self._flat = self._empty(self.numel, self.dtype)
        return self._flat

    def is_all_sent(self, index: int) -> bool:
        """Whether none of this gradient lies in the unsent range."""
        return not any(run.is_unsent for run in self._runs[index])

    def packs_on_arrival(self, index: int) -> bool:
        """Whether to `pack` this gradient without waiting for the rest of the bucket."""
        is_long = len(self._spans[index]) >= _PACK_ON_ARRIVAL
        return is_long and self._on_host and self.is_all_sent(index)

    def pack(self, gradients: Mapping[int, torch.Tensor], factor: float) -> Probe | None:
        """Add contiguous gradients times `factor`. Only the last call may bring unsent ones."""
        sent: dict[int, torch.Tensor] = {}
        unsent: dict[int, torch.Tensor] = {}
        for index, gradient in gradients.items():
            runs = self._runs[index]
            if self.packed >> index & 1:  # Its hook has fired before.
                self._part(runs[0]).add_(gradient.view(-1), alpha=factor)
                continue
            for run in runs:
                values = gradient if len(runs) == 1 else gradient.view(-1)[run.elements]
                (unsent if run.is_unsent else sent)[run.start] = values
            self.packed |= 1 << index
        if self.unsent:
            self._unsent_part = Unpacked([*unsent], [*unsent.values()], factor, self.dtype)
        if not sent:
            return None
        return ops_for(self.flat.device).pack(self.flat, [*sent], [*sent.values()], factor)

    def pack_bucket(self, flat: torch.Tensor, members: int) -> None:
        """Take gradients that are laid out as the bucket already. `members` has a bit for each."""
        self.packed = members
        for run in cut_around(range(self.bucket_numel), self.unsent):
            if run.is_unsent:
                self._unsent_part = flat[run.elements].to(self.dtype, copy=True)
            else:
                self._part(run).copy_(flat[run.elements])

    def zero_missing(self) -> None:
        """Fill in for the gradients that were not packed."""
        missing = (runs for index, runs in enumerate(self._runs) if not self.packed >> index & 1)
        if parts := [self._part(run) for runs in missing for run in runs if not run.is_unsent]:
            torch._foreach_zero_(parts)

    def packed_on_arrival(self) -> Iterator[tuple[int, torch.Tensor]]:
        """The gradients that it has so far, by index."""
        for index, runs in enumerate(self._runs):
            if self.packed >> index & 1:
                yield index, self._part(runs[0])

    def take(self) -> tuple[torch.Tensor | None, Part | None]:
        """Empty it. Returns what is to be sent, and what lies in the unsent range."""
        taken = self._flat, self._unsent_part
        self._flat, self._unsent_part, self.packed = None, None, 0
        return taken

    def _part(self, run: Run) -> torch.Tensor:
        return self.flat.narrow(0, run.start, run.elements.stop - run.elements.start)
