"""The one gradient path: from `parameter.grad`, through its bucket, to the owner's shard."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import torch

from zerocore.comm.coordinator import Coordinator
from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.phases import phase
from zerocore.zero.accumulation import Accumulation
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket, Piece
from zerocore.zero.exposure import Exposure
from zerocore.zero.outbox import Outbox, Reduction
from zerocore.zero.registry import Entry
from zerocore.zero.released import as_plain_tensors
from zerocore.zero.residency import residency
from zerocore.zero.sharded_weights import ShardedWeights

# Gradients that wait for the rest of their bucket may fill this many of the largest bucket.
MOST_WAITING_BUCKETS = 3
# With offload, this many buckets may be on their way to the host.
MOST_LANDING_BUCKETS = 2


class LossScale(Protocol):
    """What the gradient path needs to know of the loss scaler."""

    scale: float

    @property
    def is_active(self) -> bool:
        """Whether a loss has to be scaled before backward."""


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
        self.owner: object = None  # Kept alive by the hooks.
        self.exposure = Exposure(buckets) if stage == 0 else None
        self.has_run = False  # Whether there has been a backward since the last update.
        self.reached_boundary = False  # Whether the last one was its window's last.
        self._coordinator = coordinator
        self._accumulation = accumulation
        self._loss_scale = loss_scale
        self._reduces_every_backward = stage >= 2
        self._scale_local_gradients = scale_local_gradients
        self._most_in_flight = 1 if overlap else 0
        self._in_flight: deque[Reduction] = deque()
        self._landing: deque[Bucket] = deque()
        self._waiting: dict[Outbox, None] = {}
        largest = max((bucket.weights.plan.numel for bucket in buckets), default=0)
        self._most_waiting_numel = MOST_WAITING_BUCKETS * largest
        self._outboxes = [
            Outbox(bucket, wire_dtype or bucket.weights.plan.dtype, self._track)
            for bucket in buckets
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
        """Let go of `.grad`'s memory, and show the gradients at stage 0. All ranks have sent."""
        if any(reduction.borrows_gradients for reduction in self._in_flight):
            self._advance(0, MOST_LANDING_BUCKETS)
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

    def _track(self, reduction: Reduction) -> None:
        """Add a reduction's result to the shard, now or once a later one has started."""
        self._in_flight.append(reduction)
        is_complete = reduction.transfer.work is None
        self._advance(0 if is_complete else self._most_in_flight, MOST_LANDING_BUCKETS)

    def drain(self) -> None:
        """Complete the reductions that have started."""
        self._advance(leave_in_flight=0, leave_landing=0)

    def _advance(self, leave_in_flight: int, leave_landing: int) -> None:
        with phase("communication"):
            while len(self._in_flight) > leave_in_flight:
                self._landing.append(self._in_flight.popleft().finish())
            while len(self._landing) > leave_landing:
                self._landing.popleft().finish_gradient()

    def settle_shards(self, hide: bool = False) -> None:
        """Make the shards say all that is known. With `hide`, `.grad` stops showing them."""
        self.drain()
        if self.exposure is not None:
            self.exposure.take_back() if hide else self.exposure.absorb()

    def local_sums(self) -> list[torch.Tensor]:
        """The buffers in which this rank adds up micro-batches, for a memory report."""
        return [outbox.held for outbox in self._outboxes if outbox.held is not None]

    def buffers(self) -> list[torch.Tensor]:
        """The buffers of the reductions in flight, for a memory report."""
        return [tensor for reduction in self._in_flight for tensor in reduction.buffers()]

    def held_gradients(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        """This rank's flat sums that their owners have not seen, for a checkpoint."""
        return (held for outbox in self._outboxes for held in outbox.held_gradients())

    def hold_again(self, piece: Piece, gradient: torch.Tensor) -> None:
        """Take back a sum that `held_gradients` gave."""
        outbox = next(each for each in self._outboxes if each.bucket is piece.bucket)
        outbox.hold_again(piece.index, gradient)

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

    def _arrive(self, outbox: Outbox, index: int, parameter: torch.Tensor) -> None:
        backward_pass.join(self)
        plan = outbox.bucket.weights.plan
        if index not in outbox.arrived:
            outbox.arrived.add(index)
            outbox.arrived_numel += len(plan.spans[index])
        self._waiting[outbox] = None
        if self.is_reducing and outbox.is_worth_staging(index):
            outbox.stage(index, self._factor(outbox))
        if len(outbox.arrived) == len(plan.entries):
            self._dispatch(outbox)
        elif sum(each.arrived_numel for each in self._waiting) > self._most_waiting_numel:
            # Their other parameters are probably unused, and must not pin these in memory.
            others = (each for each in self._waiting if each is not outbox)
            self._dispatch(max(others, key=lambda each: each.arrived_numel))

    def _dispatch(self, outbox: Outbox) -> None:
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

    def _factor(self, outbox: Outbox) -> float:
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

    def _ranks_divisor(self, outbox: Outbox) -> int:
        is_local = outbox.bucket.weights.entries[0].is_local
        return 1 if is_local and not self._scale_local_gradients else len(self._coordinator.ranks)
