"""A bucket's gradients on their way out of this rank. Their padding holds arbitrary values.

They are *staged*: packed into the buffer that is sent. CPU ranks leave out the range that they own
themselves, which goes from `.grad` straight into the sum, and so save two passes over it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from zerocore.comm.group import Transfer
from zerocore.op_builder import Part, Unpacked, ops_for
from zerocore.phases import phase
from zerocore.zero.bucket import Bucket
from zerocore.zero.layout import Run, cut_around
from zerocore.zero.registry import Entry
from zerocore.zero.released import as_plain_tensors

# On the host a gradient this long is staged on arrival, while it is in cache. The next one can
# then have its memory.
PACK_AT_ONCE = 2**16


class Reduction(NamedTuple):
    """A bucket's reduction that has started."""

    bucket: Bucket
    transfer: Transfer
    unsent: Part | None  # This rank's own part of the sum, unless the transfer has that too.
    position: int  # Of that part, among the ranks'.

    @property
    def borrows_gradients(self) -> bool:
        """Whether it has yet to read tensors that the script may also hold, and reuse."""
        return isinstance(self.unsent, Unpacked)

    def finish(self) -> Bucket:
        """Add the result to the owner's shard."""
        parts: list[Part] = [*self.transfer.finish()]
        if self.unsent is not None:
            parts.insert(self.position, self.unsent)
        self.bucket.add_gradient(parts)
        return self.bucket

    def buffers(self) -> list[torch.Tensor]:
        """What it keeps alive."""
        own = self.unsent.sources if isinstance(self.unsent, Unpacked) else [self.unsent]
        tensors = (*self.transfer.outputs, self.transfer.source, *own)
        return [tensor for tensor in tensors if tensor is not None]


class Outbox:
    """One bucket's gradients on this rank, before they are reduced."""

    def __init__(
        self, bucket: Bucket, wire_dtype: torch.dtype, track: Callable[[Reduction], None]
    ) -> None:
        self.bucket = bucket
        self.arrived: set[int] = set()  # Entries with a gradient, in `.grad` or already staged.
        self.arrived_numel = 0
        self.held: torch.Tensor | None = None  # The sum of earlier micro-batches.
        self._contributed = 0  # A bit for each entry that is in `held` or `_staged`.
        self._staged: torch.Tensor | None = None  # What is to be sent. Never set beside `held`.
        self._unsent: Part | None = None  # Set while the reduction is being asked for.
        self._plan = bucket.weights.plan
        self._hole = bucket.group.unsent(bucket.owned_ranges, bucket.weights.coordinator.rank)
        self._runs = [cut_around(span, self._hole) for span in self._plan.spans]
        self._wire_dtype = wire_dtype
        self._track = track
        self._task = ("reduce", bucket.weights.key)
        bucket.weights.coordinator.offer(self._task, self._run_reduction)

    def is_worth_staging(self, index: int) -> bool:
        """Whether to `stage` this entry's gradient without waiting for the rest of the bucket."""
        return (
            len(self._plan.spans[index]) >= PACK_AT_ONCE
            and self.held is None
            and self.bucket.group.device.type == "cpu"
            and not any(run.is_in_hole for run in self._runs[index])
        )

    def stage(self, index: int, factor: float) -> None:
        """Move a waiting gradient, of which all is to be sent, into the buffer."""
        self._stage(self._take([index]), factor)

    def hold(self, factor: float) -> None:
        """Add the waiting gradients to the local sum."""
        if self._staged is not None:  # A backward that was to be reduced has failed midway.
            for index in self._entries(contributed=True):
                self.hold_again(index, self._staged_part(self._runs[index][0]))
            self._staged = None
        gradients = self._take(self.arrived)
        self._forget_arrivals()
        if gradients:
            packed = self._local_buffer()
            if len(gradients) < len(self._plan.entries):
                packed.zero_()
            spans = self._plan.spans
            self._pack(
                packed, {spans[i].start: gradients[i] for i in gradients if spans[i]}, factor
            )
            self._contributed |= sum(1 << index for index in gradients)
            self.held = packed if self.held is None else self.held.add_(packed)

    def send(self, factor: float) -> None:
        """Start reducing the waiting gradients and the local sum."""
        group, weights = self.bucket.group, self.bucket.weights
        if self.held is not None:
            self.hold(factor)
            self._unsent = self._stage_held()
        elif self.arrived:
            self._unsent = self._stage(self._take(self.arrived), factor)
            self._stage_zeros()
        else:
            return
        payload = (self._contributed, group.locate(self._staging_buffer()))
        self.held, self._contributed = None, 0
        self._forget_arrivals()
        if group.size == 1:
            self._run_reduction({weights.coordinator.rank: payload})
        else:
            weights.coordinator.request(self._task, True, -2 * weights.position, payload)

    def held_gradients(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        """Each parameter's part of the local sum."""
        if self.held is not None:
            for index in self._entries(contributed=True):
                yield self._plan.entries[index], self._part(self.held, index)

    def hold_again(self, index: int, gradient: torch.Tensor) -> None:
        """Take back a part that `held_gradients` gave."""
        if self.held is None:
            self.held = self._local_buffer().zero_()
        self._part(self.held, index).copy_(gradient)
        self._contributed |= 1 << index

    def discard(self) -> None:
        """Drop everything."""
        self._take(self.arrived)
        self._forget_arrivals()
        self.held, self._staged, self._unsent, self._contributed = None, None, None, 0

    def _take(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        gradients = {}
        with as_plain_tensors():
            for index in sorted(indices):
                parameter = self._plan.entries[index].parameter
                if parameter.grad is not None:
                    gradients[index] = _as_real(parameter.grad.detach())
                    parameter.grad = None
        return gradients

    def _forget_arrivals(self) -> None:
        self.arrived.clear()
        self.arrived_numel = 0

    def _entries(self, contributed: bool) -> list[int]:
        indices = range(len(self._plan.entries))
        return [index for index in indices if self._contributed >> index & 1 == contributed]

    def _stage(self, gradients: dict[int, torch.Tensor], factor: float) -> Part | None:
        """Returns what belongs in the hole, if there is one."""
        sent: dict[int, torch.Tensor] = {}
        own: dict[int, torch.Tensor] = {}
        for index, gradient in gradients.items():
            runs = self._runs[index]
            if self._contributed >> index & 1:  # Its hook has fired before.
                self._staged_part(runs[0]).add_(gradient.view(-1), alpha=factor)
                continue
            for run in runs:
                values = gradient if len(runs) == 1 else gradient.view(-1)[run.elements]
                (own if run.is_in_hole else sent)[run.start] = values
            self._contributed |= 1 << index
        self._pack(self._staging_buffer(), sent, factor)
        return Unpacked([*own], [*own.values()], factor, self._wire_dtype) if self._hole else None

    def _stage_zeros(self) -> None:
        """For the parameters that this rank has not used."""
        runs = (run for index in self._entries(contributed=False) for run in self._runs[index])
        if unused := [self._staged_part(run) for run in runs if not run.is_in_hole]:
            torch._foreach_zero_(unused)

    def _stage_held(self) -> Part | None:
        """Returns what belongs in the hole, if there is one."""
        assert self.held is not None
        own = None
        for run in cut_around(range(self._plan.numel), self._hole):
            if run.is_in_hole:
                own = self.held[run.elements].to(self._wire_dtype, copy=True)
            else:
                self._staged_part(run).copy_(self.held[run.elements])
        return own

    def _pack(self, flat: torch.Tensor, by_offset: dict[int, torch.Tensor], factor: float) -> None:
        if by_offset:
            probe = ops_for(flat.device).pack(flat, [*by_offset], [*by_offset.values()], factor)
            self.bucket.note_sent(probe)

    def _staging_buffer(self) -> torch.Tensor:
        if self._staged is None:
            numel = self._plan.numel - len(self._hole)
            self._staged = self.bucket.group.empty(numel, self._wire_dtype)
        return self._staged

    def _staged_part(self, run: Run) -> torch.Tensor:
        return self._staging_buffer().narrow(0, run.start, run.elements.stop - run.elements.start)

    def _part(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        span = self._plan.spans[index]
        return flat[span.start : span.stop]

    def _local_buffer(self) -> torch.Tensor:
        bucket = self.bucket
        return torch.empty(
            self._plan.numel, dtype=bucket.gradient.dtype, device=bucket.group.device
        )

    def _run_reduction(self, senders: Mapping[int, Any]) -> None:
        bucket, coordinator = self.bucket, self.bucket.weights.coordinator
        staged, unsent = None, None
        if coordinator.rank in senders:
            staged, unsent, self._staged, self._unsent = self._staged, self._unsent, None, None
        for contributed, _ in senders.values():
            bucket.used |= contributed
        locations = {rank: location for rank, (_, location) in senders.items()}
        with phase("communication"):
            transfer = bucket.group.start_reduce(
                staged, self._wire_dtype, bucket.owned_ranges, locations
            )
        if bucket.group.reads_peers_directly and bucket.group.size > 1:
            coordinator.keep_for_a_round(staged)
        position = sum(rank in senders for rank in bucket.group.ranks[: bucket.group.index])
        self._track(Reduction(bucket, transfer, unsent, position))


def _as_real(gradient: torch.Tensor) -> torch.Tensor:
    dense = gradient.to_dense().resolve_neg()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).contiguous()
