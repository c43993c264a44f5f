"""The one gradient path: from `parameter.grad`, through its bucket, to the owner's shard."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Transfer
from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.op_builder import ops_for
from zerocore.phases import phase
from zerocore.zero.accumulation import Accumulation
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket
from zerocore.zero.exposure import Exposure
from zerocore.zero.released import as_plain_tensors
from zerocore.zero.residency import residency
from zerocore.zero.weights import ShardedWeights

# Gradients that wait for the rest of their bucket may fill this many of the largest bucket.
_MOST_WAITING_BUCKETS = 3
# With offload, this many buckets may be on their way to the host.
_MOST_LANDING_BUCKETS = 2


class LossScale(Protocol):
    """What the gradient path needs to know of the loss scaler."""

    scale: float

    @property
    def is_active(self) -> bool:
        """Whether a loss has to be scaled before backward."""


class _Outbox:
    """One bucket's gradients on this rank, before they are reduced."""

    def __init__(self, bucket: Bucket, wire_dtype: torch.dtype, reducer: "Reducer") -> None:
        self.bucket = bucket
        self.arrived: set[int] = set()  # Entries whose gradient waits in `parameter.grad`.
        self.arrived_numel = 0
        self.held: torch.Tensor | None = None  # The sum of earlier micro-batches.
        self._contributed = 0  # A bit for each entry that is in `held` or being sent.
        self._staged: torch.Tensor | None = None
        self._wire_dtype = wire_dtype
        self._reducer = reducer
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
        payload = (self._contributed, group.locate(self._staged))
        self.held, self._contributed = None, 0
        if group.size == 1:
            self._run_reduction({weights.coordinator.rank: payload})
        else:
            weights.coordinator.request(self._task, True, -2 * weights.position, payload)

    def discard(self) -> None:
        """Drop everything."""
        self._take_arrived()
        self.held, self._contributed = None, 0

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

    def _pack(self, factor: float, local: bool) -> torch.Tensor:
        """The waiting gradients times `factor`, flat, with zeros for the rest."""
        plan, group = self.bucket.weights.plan, self.bucket.group
        if local:
            flat = torch.empty(plan.numel, dtype=self.bucket.gradient.dtype, device=group.device)
        else:
            flat = group.empty(plan.numel, self._wire_dtype)
        gradients = self._take_arrived()
        if len(gradients) < len(plan.entries):
            flat.zero_()
        sources = [plan.entries[i].flatten(each.to_dense()) for i, each in gradients.items()]
        offsets = [plan.spans[index].start for index in gradients]
        if sources:
            targets = [flat[o : o + s.numel()] for o, s in zip(offsets, sources, strict=True)]
            torch._foreach_copy_(targets, sources)
            flat.mul_(factor)
            self.bucket.note_sent(ops_for(group.device).sum_squares(targets))
        self._contributed |= sum(1 << index for index in gradients)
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
        self._reducer.track(bucket, transfer)


class Reducer:
    """Sends each bucket on its way as backward completes it."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        coordinator: Coordinator,
        accumulation: Accumulation,
        loss_scale: LossScale,
        *,
        stage: int,
        wire_dtype: torch.dtype | None,
        overlap: bool,
        scale_local_gradients: bool,
    ) -> None:
        self.exposure = Exposure(buckets) if stage == 0 else None
        self.has_run = False  # Whether there has been a backward since the last update.
        self.reached_boundary = False  # Whether the last one was its window's last.
        self._coordinator = coordinator
        self._accumulation = accumulation
        self._loss_scale = loss_scale
        self._reduces_every_backward = stage >= 2
        self._scale_local_gradients = scale_local_gradients
        self._most_in_flight = 1 if overlap else 0
        self._in_flight: deque[tuple[Bucket, Transfer]] = deque()
        self._landing: deque[Bucket] = deque()
        self._waiting: dict[_Outbox, None] = {}
        largest = max((bucket.weights.plan.numel for bucket in buckets), default=0)
        self._most_waiting_numel = _MOST_WAITING_BUCKETS * largest
        self._outboxes = [
            _Outbox(bucket, wire_dtype or bucket.weights.plan.dtype, self) for bucket in buckets
        ]
        self._handles = [
            entry.parameter.register_post_accumulate_grad_hook(partial(self._arrive, outbox, index))
            for outbox in self._outboxes
            for index, entry in enumerate(outbox.bucket.weights.entries)
        ]

    @property
    def is_reducing(self) -> bool:
        """Whether the current backward's gradients go to their owners at once."""
        window = self._accumulation
        return self._reduces_every_backward or (window.is_boundary and window.syncing)

    @property
    def is_holding(self) -> bool:
        """Whether this rank has gradients that their owners have not seen."""
        return any(outbox.held is not None for outbox in self._outboxes)

    def finish_backward(self) -> list[Coordinator]:
        """Deal with the buckets that backward left incomplete."""
        self.has_run = True
        self._take_back_exposed()
        self.reached_boundary = self._accumulation.is_boundary and self._accumulation.syncing
        for outbox in reversed(self._outboxes):
            self._dispatch(outbox)
        return [self._coordinator] if self.is_reducing else []

    def after_backward(self) -> None:
        """Show the gradients at stage 0, now that every rank has sent its own."""
        if self.exposure is not None and self.is_reducing:
            self.drain()
            self.exposure.show()

    def flush(self) -> None:
        """Send all that this rank still has, also any `.grad` that the script has assigned."""
        self._take_back_exposed()
        with as_plain_tensors():
            for outbox in reversed(self._outboxes):
                for index, entry in enumerate(outbox.bucket.weights.entries):
                    if entry.parameter.grad is not None:
                        outbox.arrived.add(index)
                outbox.send(1 / self._ranks_divisor(outbox))
        self._waiting.clear()

    def track(self, bucket: Bucket, transfer: Transfer) -> None:
        """Add a reduction's result to the shard, now or once a later one has started."""
        self._in_flight.append((bucket, transfer))
        self._advance(0 if transfer.work is None else self._most_in_flight, _MOST_LANDING_BUCKETS)

    def drain(self) -> None:
        """Complete the reductions that have started."""
        self._advance(leave_in_flight=0, leave_landing=0)

    def _advance(self, leave_in_flight: int, leave_landing: int) -> None:
        with phase("communication"):
            while len(self._in_flight) > leave_in_flight:
                bucket, transfer = self._in_flight.popleft()
                bucket.add_gradient(transfer.finish())
                self._landing.append(bucket)
            while len(self._landing) > leave_landing:
                self._landing.popleft().finish_gradient()

    def settle_shards(self, hide: bool = False) -> None:
        """Make the shards say all that is known. With `hide`, `.grad` stops showing them."""
        self.drain()
        if self.exposure is not None:
            self.exposure.take_back() if hide else self.exposure.absorb()

    def zero_grad(self) -> None:
        """The script's `clear`. Scripts for DeepSpeed call it on each micro-batch, unharmed."""
        if self.has_run and not self.reached_boundary:
            warn_once("zero_grad() has no effect in the middle of an accumulation window.")
        else:
            self.clear()

    def clear(self) -> None:
        """Forget all gradients."""
        self._take_back_exposed()
        self.drain()
        for outbox in self._outboxes:
            outbox.discard()
            outbox.bucket.clear_gradient()
        self._waiting.clear()
        self.has_run = self.reached_boundary = False

    def close(self) -> None:
        """Remove the hooks."""
        self.clear()
        for handle in self._handles:
            handle.remove()
        self._outboxes.clear()
        if self.exposure is not None:
            self.exposure.close()
            self.exposure = None

    def _take_back_exposed(self) -> None:
        if self.exposure is not None:
            self.exposure.take_back()

    def _arrive(self, outbox: _Outbox, index: int, parameter: torch.Tensor) -> None:
        backward_pass.join(self)
        plan = outbox.bucket.weights.plan
        if index not in outbox.arrived:
            outbox.arrived.add(index)
            outbox.arrived_numel += len(plan.spans[index])
        self._waiting[outbox] = None
        if len(outbox.arrived) == len(plan.entries):
            self._dispatch(outbox)
        elif sum(each.arrived_numel for each in self._waiting) > self._most_waiting_numel:
            # Their other parameters are probably unused, and must not pin these in memory.
            others = (each for each in self._waiting if each is not outbox)
            self._dispatch(max(others, key=lambda each: each.arrived_numel))

    def _dispatch(self, outbox: _Outbox) -> None:
        self._waiting.pop(outbox, None)
        if not outbox.arrived and outbox.held is None:
            return
        if isinstance(outbox.bucket.weights, ShardedWeights):
            residency.done_with(outbox.bucket.weights)
        factor = self._factor(outbox)
        if self.is_reducing:
            outbox.send(factor)
        else:
            outbox.hold(factor)

    def _factor(self, outbox: _Outbox) -> float:
        """The one divisor: it turns this backward's gradient into its share of the step's."""
        steps = self._accumulation.steps if backward_pass.divides_by_accumulation else 1
        scales = backward_pass.loss_scales
        if not scales and self._loss_scale.is_active:
            self.clear()
            raise UsageError(
                "fp16 gradients need a scaled loss. Call engine.backward(loss) or "
                "engine.scale(loss).backward(), in place of loss.backward()."
            )
        # In a chain of engines the loss may carry another engine's scale.
        carried = scales.get(id(self._loss_scale)) or next(iter(scales.values()), 1.0)
        return self._loss_scale.scale / carried / (steps * self._ranks_divisor(outbox))

    def _ranks_divisor(self, outbox: _Outbox) -> int:
        is_local = outbox.bucket.weights.entries[0].is_local
        return 1 if is_local and not self._scale_local_gradients else len(self._coordinator.ranks)
