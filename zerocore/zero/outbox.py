"""A bucket's gradients on their way out of this rank. Their padding holds arbitrary values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from zerocore.comm.group import Transfer
from zerocore.op_builder import ops_for
from zerocore.phases import phase
from zerocore.zero.bucket import Bucket
from zerocore.zero.registry import Entry
from zerocore.zero.released import as_plain_tensors


class Outbox:
    """One bucket's gradients on this rank, before they are reduced."""

    def __init__(
        self, bucket: Bucket, wire_dtype: torch.dtype, track: Callable[[Bucket, Transfer], None]
    ) -> None:
        self.bucket = bucket
        self.arrived: set[int] = set()  # Entries whose gradient waits in `parameter.grad`.
        self.arrived_numel = 0
        self.held: torch.Tensor | None = None  # The sum of earlier micro-batches.
        self.contributed = 0  # A bit for each entry that is in `held` or being sent.
        self._staged: torch.Tensor | None = None
        self._wire_dtype = wire_dtype
        self._track = track
        self._task = ("reduce", bucket.weights.key)
        bucket.weights.coordinator.offer(self._task, self._run_reduction)

    def hold(self, factor: float) -> None:
        """Add the waiting gradients to the local sum."""
        if self.arrived:
            packed = self._pack(factor, local=True)
            self.held = packed if self.held is None else self.held.add_(packed)

    def send(self, factor: float) -> None:
        """Start reducing the waiting gradients and the local sum."""
        group, weights = self.bucket.group, self.bucket.weights
        if self.held is not None:
            self.hold(factor)
            self._staged = group.empty(weights.plan.numel, self._wire_dtype).copy_(self.held)
        elif self.arrived:
            self._staged = self._pack(factor, local=False)
        else:
            return
        payload = (self.contributed, group.locate(self._staged))
        self.held, self.contributed = None, 0
        if group.size == 1:
            self._run_reduction({weights.coordinator.rank: payload})
        else:
            weights.coordinator.request(self._task, True, -2 * weights.position, payload)

    def held_gradients(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        """Each parameter's part of the local sum."""
        plan = self.bucket.weights.plan
        for index, (entry, span) in enumerate(zip(plan.entries, plan.spans, strict=True)):
            if self.held is not None and self.contributed >> index & 1:
                yield entry, self.held[span.start : span.stop]

    def hold_again(self, index: int, gradient: torch.Tensor) -> None:
        """Take back a part that `held_gradients` gave."""
        if self.held is None:
            self.held = self._local_buffer().zero_()
        span = self.bucket.weights.plan.spans[index]
        self.held[span.start : span.stop] = gradient
        self.contributed |= 1 << index

    def discard(self) -> None:
        """Drop everything."""
        self._take_arrived()
        self.held, self.contributed = None, 0

    def _take_arrived(self) -> dict[int, torch.Tensor]:
        gradients = {}
        with as_plain_tensors():
            for index in sorted(self.arrived):
                parameter = self.bucket.weights.entries[index].parameter
                if parameter.grad is not None:
                    gradients[index] = parameter.grad.detach()
                    parameter.grad = None
        self.arrived.clear()
        self.arrived_numel = 0
        return gradients

    def _local_buffer(self) -> torch.Tensor:
        numel, bucket = self.bucket.weights.plan.numel, self.bucket
        return torch.empty(numel, dtype=bucket.gradient.dtype, device=bucket.group.device)

    def _pack(self, factor: float, local: bool) -> torch.Tensor:
        """The waiting gradients times `factor`, flat, with zeros for unused parameters."""
        plan, group = self.bucket.weights.plan, self.bucket.group
        flat = self._local_buffer() if local else group.empty(plan.numel, self._wire_dtype)
        gradients = self._take_arrived()
        if len(gradients) < len(plan.entries):
            flat.zero_()
        sources = [_as_real(each) for each in gradients.values()]
        offsets = [plan.spans[index].start for index in gradients]
        self.bucket.note_sent(ops_for(group.device).pack(flat, offsets, sources, factor))
        self.contributed |= sum(1 << index for index in gradients)
        return flat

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
