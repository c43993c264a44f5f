"""A bucket's gradients on their way out of this rank. Their padding holds arbitrary values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from zerocore.comm.group import Transfer
from zerocore.op_builder import ops_for
from zerocore.phases import phase
from zerocore.zero.bucket import Bucket
from zerocore.zero.registry import Entry
from zerocore.zero.released import as_plain_tensors

# On the host a gradient this long is packed on arrival, while it is in cache. Freeing it at once
# also spares the allocator from giving pages back, and faulting them in again for the next one.
PACK_AT_ONCE = 2**16


class Outbox:
    """One bucket's gradients on this rank, before they are reduced."""

    def __init__(
        self, bucket: Bucket, wire_dtype: torch.dtype, track: Callable[[Bucket, Transfer], None]
    ) -> None:
        self.bucket = bucket
        self.arrived: set[int] = set()  # Entries with a gradient, in `.grad` or already staged.
        self.arrived_numel = 0
        self.held: torch.Tensor | None = None  # The sum of earlier micro-batches.
        self._contributed = 0  # A bit for each entry that is in `held` or `_staged`.
        self._staged: torch.Tensor | None = None  # What is to be sent. Never set beside `held`.
        self._plan = bucket.weights.plan
        self._wire_dtype = wire_dtype
        self._track = track
        self._task = ("reduce", bucket.weights.key)
        bucket.weights.coordinator.offer(self._task, self._run_reduction)

    def is_worth_staging(self, index: int) -> bool:
        """Whether to `stage` this entry's gradient without waiting for the rest of the bucket."""
        is_large = len(self._plan.spans[index]) >= PACK_AT_ONCE
        return is_large and self.held is None and self.bucket.group.device.type == "cpu"

    def stage(self, indices: Iterable[int], factor: float) -> None:
        """Move some waiting gradients into the buffer that is to be sent."""
        if self._staged is None:
            self._staged = self.bucket.group.empty(self._plan.numel, self._wire_dtype)
        gradients = self._take(indices)
        for index in [index for index in gradients if self._contributed >> index & 1]:
            self._part(self._staged, index).add_(gradients.pop(index).view(-1), alpha=factor)
        self._pack(self._staged, gradients, factor)

    def hold(self, factor: float) -> None:
        """Add the waiting gradients to the local sum."""
        if self._staged is not None:  # A backward that was to be reduced has failed midway.
            self.held, self._staged = self._local_buffer().copy_(self._completed()), None
        gradients = self._take(self.arrived)
        self._forget_arrivals()
        if gradients:
            packed = self._local_buffer()
            if len(gradients) < len(self._plan.entries):
                packed.zero_()
            self._pack(packed, gradients, factor)
            self.held = packed if self.held is None else self.held.add_(packed)

    def send(self, factor: float) -> None:
        """Start reducing the waiting gradients and the local sum."""
        group, weights = self.bucket.group, self.bucket.weights
        if self.held is not None:
            self.hold(factor)
            self._staged = group.empty(self._plan.numel, self._wire_dtype).copy_(self.held)
        elif self.arrived:
            self.stage(self.arrived, factor)
            self._staged = self._completed()
        else:
            return
        payload = (self._contributed, group.locate(self._staged))
        self.held, self._contributed = None, 0
        self._forget_arrivals()
        if group.size == 1:
            self._run_reduction({weights.coordinator.rank: payload})
        else:
            weights.coordinator.request(self._task, True, -2 * weights.position, payload)

    def held_gradients(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        """Each parameter's part of the local sum."""
        for index, entry in enumerate(self._plan.entries):
            if self.held is not None and self._contributed >> index & 1:
                yield entry, self._part(self.held, index)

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
        self.held, self._staged, self._contributed = None, None, 0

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

    def _pack(self, flat: torch.Tensor, gradients: dict[int, torch.Tensor], factor: float) -> None:
        if gradients:
            offsets = [self._plan.spans[index].start for index in gradients]
            probe = ops_for(flat.device).pack(flat, offsets, list(gradients.values()), factor)
            self.bucket.note_sent(probe)
            self._contributed |= sum(1 << index for index in gradients)

    def _completed(self) -> torch.Tensor:
        """The staged buffer, with zeros for the parameters that this rank has not used."""
        assert self._staged is not None
        indices = range(len(self._plan.entries))
        if unused := [
            self._part(self._staged, i) for i in indices if not self._contributed >> i & 1
        ]:
            torch._foreach_zero_(unused)
        return self._staged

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
        staged = None
        if coordinator.rank in senders:
            staged, self._staged = self._staged, None
        for contributed, _ in senders.values():
            bucket.used |= contributed
        locations = {rank: location for rank, (_, location) in senders.items()}
        with phase("communication"):
            transfer = bucket.group.start_reduce(
                staged, self._wire_dtype, bucket.owned_ranges, locations
            )
        if bucket.group.reads_peers_directly and bucket.group.size > 1:
            coordinator.keep_for_a_round(staged)
        self._track(bucket, transfer)


def _as_real(gradient: torch.Tensor) -> torch.Tensor:
    dense = gradient.to_dense().resolve_neg()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).contiguous()
