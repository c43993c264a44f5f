"""The hooks that take gradients from autograd, and the reduce-scatters that are in flight."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch
from torch.utils.hooks import RemovableHandle

from zerocore.comm.collectives import Handle
from zerocore.comm.order import Order, Pass
from zerocore.config import Config
from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.op_builder import Part, Unpacked
from zerocore.phases import phase
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket
from zerocore.zero.grads.accumulation import Accumulation
from zerocore.zero.grads.policy import MOST_DOWNLOADS, ReducePolicy
from zerocore.zero.grads.visible import VisibleGradients
from zerocore.zero.plan import BucketPlan
from zerocore.zero.stage3.scheduler import scheduler


class LossScale(Protocol):
    """What the gradient path needs to know of the loss scaler."""

    scale: float

    @property
    def is_active(self) -> bool:
        """Whether a loss has to be scaled before backward."""


class Reducer:
    """Reduce-scatters each bucket as backward completes it."""

    def __init__(
        self, order: Order, config: Config, accumulation: Accumulation, loss_scale: LossScale
    ) -> None:
        self.has_run = False  # Whether there has been a backward since the last update.
        self.reached_boundary = False  # Whether the last one was its window's last.
        self.visible = VisibleGradients()
        self._order, self._accumulation, self._loss_scale = order, accumulation, loss_scale
        self._stage = config.zero_optimization.stage
        self._most_in_flight = 1 if config.zero_optimization.overlap_comm else 0
        self._last_share: float | None = None
        self._in_flight: deque[tuple[Bucket, Handle[list[Part]]]] = deque()
        self._downloading: deque[Bucket] = deque()
        self._buckets: dict[BucketPlan, Bucket] = {}
        self._policy = ReducePolicy([])
        self._hooks: list[RemovableHandle] = []

    def attach(self, buckets: Sequence[Bucket]) -> None:
        """Take the gradients of these buckets from now on, and of no others."""
        while self._hooks:
            self._hooks.pop().remove()
        self._buckets = {bucket.plan: bucket for bucket in buckets}
        self._policy = ReducePolicy(self._buckets)
        for fragment in (fragment for bucket in buckets for fragment in bucket.fragments):
            with hookable(fragment.info.parameter) as parameter:
                arrive = partial(self._arrive, fragment.bucket, fragment.index)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(arrive))
                if self._stage == 0:  # Or another backward would add to the shard that is shown.
                    self._hooks.append(parameter.register_hook(self.visible.hide))

    @property
    def is_reducing(self) -> bool:
        """Whether the current backward's gradients are reduced at once, or added up locally."""
        window = self._accumulation
        return self._stage >= 2 or (window.is_boundary and window.syncing)

    @property
    def has_local_sums(self) -> bool:
        """Whether this rank has gradients that no reduce-scatter has seen."""
        return any(bucket.local_grads.sum is not None for bucket in self._buckets.values())

    @property
    def last_share(self) -> float:
        """What the last backward's gradients were multiplied by, before dividing by the ranks."""
        return self._last_share or 1 / self._accumulation.steps

    def finish_backward(self) -> list[Order]:
        """Deal with the buckets that backward left incomplete."""
        self.has_run = True
        self.visible.hide()
        self.reached_boundary = self._accumulation.is_boundary and self._accumulation.syncing
        for bucket in reversed(self._buckets.values()):
            self._dispatch(bucket)
        return [self._order] if self.is_reducing else []

    def after_backward(self) -> None:
        """Let go of `.grad`'s memory, and show the gradients at stage 0. All ranks have sent."""
        parts = (part for _, handle in self._in_flight for part in handle.output)
        if any(isinstance(part, Unpacked) for part in parts):
            self._advance(0, MOST_DOWNLOADS)
        if self._stage == 0 and self.is_reducing:
            self.show()

    def show(self) -> None:
        """Set `.grad` to the reduced gradients. Stage 0 only."""
        self.drain()
        for bucket in self._buckets.values():
            self.visible.show(bucket.used_fragments())

    def flush(self, share: float = 1.0) -> None:
        """Reduce all that this rank still has, with `share` times any `.grad` that is set."""
        self.visible.hide()
        for plan, bucket in reversed(self._buckets.items()):
            self._policy.take(plan)
            bucket.reduce_grads(range(len(plan.infos)), share / plan.placement.divisor, Pass.NONE)

    def track(self, bucket: Bucket, handle: Handle[list[Part]]) -> None:
        """Add a reduce-scatter's output to the shard, now or once a later one is launched."""
        self._in_flight.append((bucket, handle))
        self._advance(0 if handle.work is None else self._most_in_flight, MOST_DOWNLOADS)

    def drain(self) -> None:
        """Wait for the pending reduce-scatters, and adopt edits to a `.grad` that is shown."""
        self._advance(0, 0)
        self.visible.adopt_edits()

    def buffers(self) -> Iterator[torch.Tensor]:
        """The tensors of the reduce-scatters in flight, for a memory report."""
        for _, handle in self._in_flight:
            for part in (*handle.output, handle.input):
                if part is not None:
                    yield from part.sources if isinstance(part, Unpacked) else [part]

    def zero_grad(self) -> bool:
        """The script's `clear`, if this is the time. DeepSpeed's call it on each micro-batch."""
        if self.has_run and not self.reached_boundary:
            warn_once("zero_grad() has no effect in the middle of an accumulation window.")
            return False
        self.clear()
        return True

    def clear(self) -> None:
        """Forget all gradients."""
        self.visible.hide()
        self._order.withdraw({bucket.reduce_task for bucket in self._buckets.values()})
        self.drain()
        for plan, bucket in self._buckets.items():
            bucket.local_grads.discard(self._policy.take(plan))
            bucket.grad_shard.clear()
        self.has_run = self.reached_boundary = False

    def _advance(self, leave_in_flight: int, leave_downloading: int) -> None:
        with phase("communication"):
            while len(self._in_flight) > leave_in_flight:
                bucket, handle = self._in_flight.popleft()
                bucket.grad_shard.add(handle.wait(), are_borrowed=bucket.group.is_one_sided)
                self._downloading.append(bucket)
            while len(self._downloading) > leave_downloading:
                self._downloading.popleft().grad_shard.wait_for_downloads()

    def _arrive(self, bucket: Bucket, index: int, parameter: torch.Tensor) -> None:
        backward_pass.join(self)
        ready = self._policy.arrive(bucket.plan, index)
        if self.is_reducing and bucket.local_grads.buffer.packs_on_arrival(index):
            bucket.local_grads.pack_on_arrival(index, self._factor(bucket))
        if ready is not None:
            self._dispatch(self._buckets[ready])

    def _dispatch(self, bucket: Bucket) -> None:
        if not self._policy.has_arrivals(bucket.plan) and bucket.local_grads.sum is None:
            return
        if bucket.plan.sharding.reshards:
            scheduler.policy.done_with(bucket)
        factor = self._factor(bucket)
        if self.is_reducing:
            bucket.reduce_grads(self._policy.take(bucket.plan), factor, Pass.BACKWARD)
        else:
            bucket.local_grads.accumulate(self._policy.take(bucket.plan), factor)

    def _factor(self, bucket: Bucket) -> float:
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
        self._last_share = self._loss_scale.scale / carried / steps
        return self._loss_scale.scale / carried / (steps * bucket.plan.placement.divisor)


@contextmanager
def hookable(parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    """A block in which a frozen parameter takes hooks too, which it needs once it is unfrozen."""
    required_grad = parameter.requires_grad
    yield parameter.requires_grad_(True)
    parameter.requires_grad_(required_grad)
