"""The hooks that take gradients from autograd, and the reduce-scatters that are in flight."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch.utils.hooks import RemovableHandle

from zerocore.comm.collectives import Handle
from zerocore.comm.messages import Pass
from zerocore.comm.order import Order
from zerocore.config import Config
from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.op_builder import Part, Unpacked
from zerocore.phases import phase
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket
from zerocore.zero.grads.accumulation import Accumulation
from zerocore.zero.grads.groups import average_across_groups
from zerocore.zero.grads.hooks import after_all_others, hookable, weakly
from zerocore.zero.grads.policy import MOST_DOWNLOADS, ReducePolicy
from zerocore.zero.grads.ungrouped import UngroupedGradients
from zerocore.zero.grads.visible import VisibleGradients
from zerocore.zero.params import Fragment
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

    only_reads = False

    def __init__(
        self, order: Order, config: Config, accumulation: Accumulation, loss_scale: LossScale
    ) -> None:
        zero = config.zero_optimization
        self.order, self.loss_scale = order, loss_scale
        self.passes = 0  # How many backward passes have begun.
        self.is_in_pass = False  # It stays set if an exception cuts one short.
        self.has_run = False  # Whether there has been a backward since the last update.
        self.has_sent = False  # Whether peers have gradients of this rank's since then.
        self.reached_boundary = False  # Whether the last backward was its window's last.
        self.is_unreduced = False  # Whether it has left gradients in the ranks' local sums.
        self.is_unaveraged = False  # Whether the groups of MiCS have different gradients.
        self.reduces_each_backward = zero.stage >= 2
        self._multiplier: float | None = None  # The verdict's, during an update.
        self._accumulation = accumulation
        self._most_in_flight = 1 if zero.overlap_comm else 0
        self._last_share: float | None = None
        self._in_flight: deque[tuple[Bucket, Handle[list[Part]]]] = deque()
        self._downloading: deque[Bucket] = deque()  # Their last gradients are still on the device.
        self._unfinished: dict[Bucket, None] = {}  # Their shards may lack a download.
        self._buckets: dict[BucketPlan, Bucket] = {}
        self._in_order: list[Bucket] = []
        self._policy = ReducePolicy([])
        self._hooks: list[RemovableHandle] = []
        self.ungrouped = UngroupedGradients(self, zero.stage3_max_live_parameters)
        self.visible = VisibleGradients(self)  # Last, as the responder may then look at all this.

    def attach(self, buckets: Sequence[Bucket]) -> None:
        """Take the gradients of these buckets from now on, and of no others."""
        while self._hooks:
            self._hooks.pop().remove()
        self._buckets, self._in_order = {bucket.plan: bucket for bucket in buckets}, list(buckets)
        self._policy = ReducePolicy(self._buckets)
        self.visible.attach(self._in_order)
        for number, bucket in enumerate(buckets):
            for index, info in enumerate(bucket.plan.infos):
                arrive = after_all_others(weakly(self._arrive, number, index))
                with hookable(info.parameter) as parameter:
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(arrive))

    @property
    def is_reducing(self) -> bool:
        """Whether the current backward's gradients are reduced at once, or added up locally."""
        window = self._accumulation
        is_due = window.is_boundary and window.reduces_at_boundary
        return window.syncing and (self.reduces_each_backward or is_due)

    @property
    def has_local_sums(self) -> bool:
        """Whether this rank has gradients that no reduce-scatter has seen."""
        return any(bucket.local_grads.sum is not None for bucket in self._in_order)

    @property
    def last_share(self) -> float:
        """What the last backward's gradients were multiplied by, before dividing by the ranks."""
        return self._last_share or 1 / self._accumulation.steps

    @property
    def scale(self) -> float:
        """What the shards hold, divided by what the script sees."""
        return 1 / self._multiplier if self._multiplier else self.loss_scale.scale

    def has_gradients(self) -> bool:
        """Whether there are any that no update has used."""
        return self.has_run or self.is_in_pass or self.has_sent

    def share_of_this_pass(self) -> float:
        """The one divisor: it turns this backward's gradient into its share of the step's."""
        steps = self._accumulation.steps if backward_pass.divides_by_accumulation else 1
        scales = backward_pass.loss_scales
        # In a chain of engines the loss may carry another engine's scale.
        carried = scales.get(id(self.loss_scale)) or next(iter(scales.values()), 1.0)
        return self.loss_scale.scale / carried / steps

    # A backward pass

    def join_backward(self) -> None:
        """Take part in the running backward."""
        backward_pass.join(self)
        if not self.is_in_pass:
            with self.order.lock:
                self.is_in_pass, self.passes = True, self.passes + 1
                self.visible.drops = self.ungrouped.drops = 0
                self.visible.shards_change()

    def finish_backward(self) -> list[Order]:
        """Deal with the buckets that backward left incomplete."""
        self.has_run = True
        self.note_boundary()
        for bucket in reversed(self._in_order):
            self._dispatch(bucket)
        self.order.note_written()
        self.is_unreduced, self.is_in_pass = not self.is_reducing, False
        return [self.order] if self.is_reducing else []

    def note_boundary(self) -> None:
        """Record whether the gradients so far complete their window."""
        window = self._accumulation
        self.reached_boundary = self.has_run and window.is_boundary and window.syncing

    def after_backward(self) -> None:
        """Let go of `.grad`'s memory, and show the gradients. All ranks have sent."""
        parts = (part for _, handle in self._in_flight.copy() for part in handle.output)
        is_unpacked = any(isinstance(part, Unpacked) for part in parts)
        self._advance(0 if is_unpacked else self._most_in_flight, 0)
        self.visible.open()

    def end_failed_pass(self) -> None:
        """Keep what a backward had computed when it raised, as PyTorch does, in the local sums."""
        with self.order.lock:
            for plan, bucket in self._buckets.items():
                factor = self.last_share / plan.divisor
                bucket.local_grads.accumulate(self._policy.take(plan), factor)
            self.order.note_written()
            self.is_in_pass = False
            # So that `zero_grad` drops it, wherever the window stands.
            self.has_run = self.reached_boundary = self.is_unreduced = self.visible.is_open = True

    def resume(self, has_run: bool, reached_boundary: bool) -> None:
        """Go on with a window whose gradients have been loaded."""
        self.has_run, self.reached_boundary = has_run, reached_boundary
        self.has_sent = any(each.bucket.group.size > 1 for each in self.used_fragments())
        self.is_unreduced = self.has_local_sums

    # Reduce-scatters

    def flush(self) -> None:
        """Apply the script's edits, and reduce all that this rank still has."""
        self.visible.apply_edits()
        for plan, bucket in reversed(self._buckets.items()):
            self._policy.take(plan)
            factor = self.last_share / plan.divisor
            bucket.reduce_grads(range(len(plan.infos)), factor, Pass.NONE)
        self.is_unreduced = self.is_in_pass = False

    def reduce_local_sums(self, call: str) -> None:
        """Reduce every rank's local sums. All call it in one round, so it can ask for no task."""
        channel = self.order.channel
        by_key = {bucket.key[:]: bucket for bucket in self._in_order}
        own = [key for key, bucket in by_key.items() if bucket.local_grads.sum is not None]
        for key in sorted({key for _, keys in channel.exchange(call, own).values for key in keys}):
            sent = None
            if key in own:
                buffer = by_key[key].local_grads.pack((), 1.0)
                sent = buffer.packed, by_key[key].group.describe(buffer)
            by_rank = channel.all_gather_object(call, sent)
            if key in by_key:
                by_key[key].reduce_from(
                    {r: by_rank[r] for r in by_key[key].group.ranks if by_rank[r]}
                )
        self.is_unreduced = False

    def track(self, bucket: Bucket, handle: Handle[list[Part]], has_sent: bool) -> None:
        """Add a reduce-scatter's output to the shard, now or once a later one is launched."""
        self.has_sent |= has_sent
        self.is_unaveraged |= bucket.across_groups.size > 1
        self.visible.questions.forget_answers()
        self._in_flight.append((bucket, handle))
        self._advance(0 if handle.work is None else self._most_in_flight, MOST_DOWNLOADS)

    def drain(self) -> None:
        """Wait for the pending reduce-scatters, and for their way to the host."""
        with self.order.lock, phase("communication"):
            self._advance(0, MOST_DOWNLOADS)
            self._finish_downloads()

    def complete_shards(self) -> None:
        """The same, and then have each shard hold the mean of all ranks. Collective."""
        self.drain()
        if self.is_unaveraged:
            self.is_unaveraged = False
            with phase("communication"):
                average_across_groups(self._in_order)

    def buffers(self) -> Iterator[torch.Tensor]:
        """The tensors of the reduce-scatters in flight, for a memory report."""
        for _, handle in self._in_flight.copy():
            for part in (*handle.output, handle.input):
                if part is not None:
                    yield from part.sources if isinstance(part, Unpacked) else [part]

    def tensors(self) -> Iterator[torch.Tensor]:
        """Those, and all other gradients that are not in a shard."""
        sums = (bucket.local_grads.sum for bucket in self._in_order)
        yield from (*self.buffers(), *(each for each in sums if each is not None))
        yield from self.ungrouped.tensors()

    # The script's own changes

    def show_clipped(self, multiplier: float) -> None:
        """Until `clear`, show the gradients as the update takes them."""
        with self.order.lock:
            self._multiplier = multiplier
            self.visible.shards_change()

    def add_own(self, fragment: Fragment, gradient: torch.Tensor) -> None:
        """Take a gradient that the script has computed on this rank, to be averaged."""
        local, plan = fragment.bucket.local_grads, fragment.bucket.plan
        factor = self.scale / plan.divisor
        flat = fragment.info.flatten(gradient).to(plan.master_dtype) * factor
        summed = local.summed_part(fragment.index)
        local.restore(fragment.index, flat if summed is None else flat + summed)

    def discard_own(self, fragment: Fragment) -> None:
        """Drop what this rank has not sent yet of one gradient."""
        if self.is_in_pass:
            self.end_failed_pass()
        fragment.bucket.local_grads.drop_summed(fragment.index)

    def may_zero_grad(self) -> bool:
        """Not in the middle of a window, since DeepSpeed scripts call it on each micro-batch."""
        if self.has_run and not self.reached_boundary and not self.is_in_pass:
            warn_once("zero_grad() has no effect in the middle of an accumulation window.")
            return False
        return True

    def zero_grad(self) -> bool:
        """`drop_all`, if this is the time."""
        if may := self.may_zero_grad():
            self.drop_all()
        return may

    def drop_all(self) -> None:
        """Drop this rank's gradients. The shards hold the peers' too, so they stay for now."""
        with self.order.lock:
            self._discard_unsent()
            for bucket in self._in_order:
                if bucket.group.size == 1:
                    self.drain()
                    bucket.grad_shard.clear()
            self.visible.drop_all()

    def clear_shards(self) -> None:
        """Forget the gradients that have been sent. All ranks do."""
        self.order.withdraw({bucket.reduce_task for bucket in self._in_order})
        self.drain()
        for bucket in self._in_order:
            bucket.grad_shard.clear()
        self.has_sent = self.is_unaveraged = False

    def clear(self) -> None:
        """Forget all gradients. All ranks do."""
        self.clear_shards()
        self._discard_unsent()
        self.visible.clear()
        self._multiplier = None

    def used_fragments(self) -> Iterator[Fragment]:
        """The fragments that have a gradient."""
        return (fragment for bucket in self._in_order for fragment in bucket.used_fragments())

    def _discard_unsent(self) -> None:
        for plan, bucket in self._buckets.items():
            bucket.local_grads.discard(self._policy.take(plan))
        self.has_run = self.reached_boundary = self.is_unreduced = self.is_in_pass = False

    def _advance(self, leave_in_flight: int, leave_downloading: int) -> None:
        with self.order.lock, phase("communication"):
            while len(self._in_flight) > leave_in_flight:
                bucket, handle = self._in_flight.popleft()
                bucket.grad_shard.add(handle.wait(), are_borrowed=bucket.group.is_one_sided)
                self._downloading.append(bucket)
                self._unfinished[bucket] = None
            if self.order.is_away:  # Only the training stream may release a source.
                self._finish_downloads()
            while len(self._downloading) > leave_downloading:
                self._downloading.popleft().grad_shard.release_download()

    def _finish_downloads(self) -> None:
        for bucket in self._unfinished:
            bucket.grad_shard.wait_for_downloads()
        self._unfinished.clear()
        self._downloading.clear()

    def _arrive(self, number: int, index: int) -> None:
        self.join_backward()
        if not backward_pass.loss_scales and self.loss_scale.is_active:
            self._policy.arrive(self._in_order[number].plan, index)
            self.drop_all()
            raise UsageError(
                "fp16 gradients need a scaled loss. Call engine.backward(loss) or "
                "engine.scale(loss).backward(), in place of loss.backward()."
            )
        bucket, self._last_share = self._in_order[number], self.share_of_this_pass()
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
        return self.share_of_this_pass() / bucket.plan.divisor
