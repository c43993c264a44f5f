"""What the engine holds for a while: unsharded weights, and gradients on their way to a shard.

This drives the engine's own unshard and reduce policies over a trace's marks, and counts bytes.
"""

from collections import Counter, deque
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch

from zerocore.comm.gloo import unsent_range
from zerocore.comm.gradient_buffer import GradientBuffer
from zerocore.config import Config
from zerocore.memory.model_state import ModelState
from zerocore.memory.tracing import Event, Mark
from zerocore.zero.grads.policy import MOST_DOWNLOADS, ReducePolicy
from zerocore.zero.layout import overlap
from zerocore.zero.plan import BucketPlan, local_sum_dtype, reduce_dtype
from zerocore.zero.stage3.policy import UnshardPolicy, prefetch_limits
from zerocore.zero.stage3.reuse import ReusePolicy
from zerocore.zero.store import GRAD, PARAM, Tier

# The first, a middle and the last micro-batch of a window each hold something else.
DISTINCT_MICRO_BATCHES = 3


class Held(IntEnum):
    """The columns of `play_window`'s result."""

    GRADIENTS = 0
    BUFFERS = 1
    ON_HOST = 2


def play_window(
    marks: Sequence[Mark],
    state: ModelState,
    config: Config,
    accumulation_steps: int,
    shares_memory: bool,
) -> np.ndarray:
    """Bytes by micro-batch, then by mark, then at it (0) or until the next (1), then Held."""
    weights = _Weights(state, config, shares_memory)
    gradients = _Gradients(state, config, weights, shares_memory)
    for mark in marks:  # Prefetching follows the order of the step before.
        weights.play(mark)
    weights.end_backward()

    count = min(accumulation_steps, DISTINCT_MICRO_BATCHES)
    window = []
    for micro_batch in range(count):
        gradients.is_reducing = config.zero_optimization.stage >= 2 or micro_batch == count - 1
        weights.update_follows = micro_batch == count - 1
        rows = []
        for position, mark in enumerate(marks):
            weights.play(mark)
            gradients.peak = gradients.now()
            arrived = gradients.arrive(mark.name) if mark.event is Event.GRADIENT else 0
            if position == len(marks) - 1:
                gradients.dispatch_rest(arrived)
            rows.append((gradients.peak, gradients.now()))
        weights.end_backward()
        window.append(rows)
    return np.array(window, dtype=np.float64)


class _CountedBucket:
    """Stands in for a bucket, and enters the bytes of its all-gather in `held`."""

    def __init__(self, nbytes: int, held: dict["_CountedBucket", int]) -> None:
        self.is_unsharded = self._is_kept = False
        self._nbytes, self._held = nbytes, held

    def unshard(self, backward: bool) -> None:
        self._held[self], self._is_kept = self._nbytes, False

    def wait_for_unshard(self) -> None:
        self.is_unsharded = True

    def reshard(self, keep: bool) -> None:
        self._is_kept, self.is_unsharded = self._is_kept or keep, False
        if not self._is_kept:
            self._held.pop(self, None)

    def drop_kept(self) -> None:
        if self._is_kept:
            self._is_kept = False
            del self._held[self]


class _Weights:
    """Tells an UnshardPolicy what the stage 3 hooks would."""

    def __init__(self, state: ModelState, config: Config, shares_memory: bool) -> None:
        self._policy, self._is_backward = UnshardPolicy(), False
        self.update_follows = True
        self._held: dict[_CountedBucket, int] = {}
        self._buckets: dict[BucketPlan, _CountedBucket] = {}
        self._by_parameter: dict[str, _CountedBucket] = {}
        self._by_module: dict[str | None, list[_CountedBucket]] = {}
        plans = [plan for plan in state.planned.buckets if plan.sharding.reshards]
        limits = prefetch_limits(config, (plan.numel for plan in plans))
        reuse = ReusePolicy(config)
        for plan in plans:
            is_offloaded = state.planned.buckets[plan][PARAM].tier is not Tier.DEVICE
            # A lone rank computes with the shard itself, if that is on the device.
            is_copied = plan.sharding.param_shards > 1 or is_offloaded
            bucket = _CountedBucket(is_copied * plan.numel * plan.dtype.itemsize, self._held)
            unit, is_slow = plan.infos[0].unit, is_offloaded or not shares_memory
            savings = (limits, reuse) if is_slow else (None, None)
            self._policy.add(bucket, unit, plan.numel, *savings)
            self._buckets[plan] = bucket
            self._by_module.setdefault(unit, []).append(bucket)
            self._by_parameter |= {n: bucket for i in plan.infos for n in (i.name, *i.aliases)}
        for name, bucket in self._by_parameter.items():
            self._by_module.setdefault(name.rpartition(".")[0], []).append(bucket)

    @property
    def nbytes(self) -> int:
        return sum(self._held.values())

    def play(self, mark: Mark) -> None:
        if mark.event is Event.ENTER:
            self._policy.enter(mark.name)
            for bucket in self._by_module.get(mark.name, ()):
                self._policy.use(bucket, self._is_backward)
        elif mark.event is Event.LEAVE:
            self._policy.leave()
        elif mark.event is Event.BACKWARD:
            self._policy.end_pass()
            self._is_backward, self._policy.update_follows = True, self.update_follows
        elif mark.name in self._by_parameter:
            bucket = self._by_parameter[mark.name]
            if mark.event is Event.USE or bucket.is_unsharded:  # A gradient needs no all-gather.
                self._policy.use(bucket, self._is_backward)

    def done_with(self, plan: BucketPlan) -> None:
        if plan in self._buckets:
            self._policy.done_with(self._buckets[plan])

    def end_backward(self) -> None:
        self._policy.end_backward()
        self._policy.end_pass()
        self._is_backward = False


class _Gradients:
    """The gradients that have left autograd and not yet reached their shard."""

    def __init__(
        self, state: ModelState, config: Config, weights: _Weights, shares_memory: bool
    ) -> None:
        self.is_reducing = True
        self.peak = (0, 0, 0)
        self._weights, self._shares_memory, self._on_gpu = weights, shares_memory, state.on_gpu
        self._overlaps = config.zero_optimization.overlap_comm
        self._shards = {p: each[GRAD] for p, each in state.planned.buckets.items() if p.is_trained}
        self._policy = ReducePolicy(self._shards)
        self._places = {i.name: (p, index) for p in self._shards for index, i in enumerate(p.infos)}
        self._buffers = {
            plan: _gradient_buffer(plan, reduce_dtype(plan, state.mesh, config), state.on_gpu)
            for plan in self._shards
        }
        self._sum_dtypes = {p: local_sum_dtype(p, state.mesh, config) for p in self._shards}
        self._unpacked: Counter[BucketPlan] = Counter()  # The bytes that wait in `.grad`.
        self._unsent: Counter[BucketPlan] = Counter()  # Of those that reach into the unsent range.
        self._packed: dict[BucketPlan, int] = {}
        self._sums: dict[BucketPlan, int] = {}
        self._filled: set[BucketPlan] = set()
        # The floor counts every gradient shard, but these have yet to get their first addend.
        self._unallocated = {
            p: each.nbytes for p, each in self._shards.items() if each.is_transient
        }
        self._counted_twice = 0  # Bytes that the trace has too.
        self._in_flight = 0
        self._bucket_in_flight: BucketPlan | None = None
        self._sum_to_come = 0  # What waiting for the reduce-scatter in flight will allocate.
        self._downloading: deque[int] = deque(maxlen=MOST_DOWNLOADS)  # Kept on the device.
        self._arrivals: dict[BucketPlan, int] = {}  # On the host; see Note [Downloads].

    def now(self, gradients: int = 0, buffers: int = 0) -> tuple[int, int, int]:
        """The columns of `Held`, with some bytes more."""
        gradients += sum(self._sums.values()) + self._unpacked.total()
        gradients -= sum(self._unallocated.values())
        buffers += self._in_flight + self._weights.nbytes + sum(self._packed.values())
        return gradients, buffers + sum(self._downloading), sum(self._arrivals.values())

    def arrive(self, name: str) -> int:
        """Take a gradient, which the trace counts for the length of its mark. Returns its bytes."""
        plan, index = self._places[name]
        buffer, size = self._buffers[plan], len(plan.spans[index]) * plan.dtype.itemsize
        self._unsent[plan] += 0 if buffer.is_all_sent(index) else size
        is_packed = self.is_reducing and buffer.packs_on_arrival(index) and plan not in self._sums
        if is_packed:
            self._packed[plan] = buffer.numel * buffer.dtype.itemsize
            self._reach()
        if (ready := self._policy.arrive(plan, index)) is not None:
            self._dispatch(ready, last_gradient=size if ready is plan else 0)
        if ready is not plan and not is_packed:
            self._unpacked[plan] += size
        return size

    def dispatch_rest(self, last_gradient: int) -> None:
        self._counted_twice = last_gradient
        for plan in reversed(self._shards):
            if self._policy.has_arrivals(plan):
                self._dispatch(plan)
        self._allocate_shard(self._bucket_in_flight)
        self._reach(buffers=self._sum_to_come)
        self._counted_twice = 0
        self._downloading.clear()

    def _dispatch(self, plan: BucketPlan, last_gradient: int = 0) -> None:
        buffer, shard = self._buffers[plan], self._shards[plan]
        width = buffer.dtype.itemsize
        packed, local_sum = buffer.numel * width, plan.numel * self._sum_dtypes[plan].itemsize
        unsent = self._unsent.pop(plan, 0)
        self._policy.take(plan)
        self._weights.done_with(plan)
        self._packed.pop(plan, None)
        self._reach(buffers=local_sum if plan in self._sums or not self.is_reducing else packed)
        del self._unpacked[plan]
        if not self.is_reducing:
            self._sums[plan] = local_sum
            return
        if plan in self._sums:
            unsent = len(buffer.unsent) * width
            self._reach(-last_gradient, packed + unsent)
            del self._sums[plan]

        output = shard.numel * width
        uses_backend = len(plan.sharding.ranks) > 1 and not self._shares_memory
        is_scattered = uses_backend and not buffer.is_replicated
        in_flight = packed + unsent + is_scattered * (output if self._on_gpu else packed)
        summed = 0
        if shard.tier is Tier.DISK:  # The host's buffers for it count as model state.
            summed = shard.nbytes * self._on_gpu
        elif shard.tier is Tier.HOST:
            if not self._on_gpu:  # The ranks' parts are added up before they leave.
                output = summed = shard.nbytes
            # Only a first gradient of the right dtype lands in place.
            fits = summed or width == shard.dtype.itemsize
            if not fits or plan in self._filled:
                self._arrivals[plan] = output
            self._filled.add(plan)
        self._allocate_shard(self._bucket_in_flight)
        if uses_backend and self._overlaps:
            self._reach(-last_gradient, in_flight + self._sum_to_come)
            self._in_flight, self._sum_to_come, self._bucket_in_flight = in_flight, summed, plan
        else:
            self._allocate_shard(plan)
            self._reach(-last_gradient, in_flight + max(summed, self._sum_to_come))
            self._in_flight = self._sum_to_come = 0
        if shard.tier is Tier.HOST and self._on_gpu:
            self._downloading.append(output)

    def _allocate_shard(self, plan: BucketPlan | None) -> None:
        if plan is not None:
            self._unallocated.pop(plan, None)

    def _reach(self, gradients: int = 0, buffers: int = 0) -> None:
        now = self.now(gradients - self._counted_twice, buffers)
        self.peak = max(self.peak, now, key=lambda held: sum(held[:2]))


def _gradient_buffer(plan: BucketPlan, dtype: torch.dtype, on_gpu: bool) -> GradientBuffer:
    """That of the rank which keeps most gradients in `.grad`."""
    shards = plan.optimizer_shards

    def kept(unsent: range) -> int:
        return sum(len(span) for span in plan.spans if overlap(span, unsent)[0].stop)

    options = (unsent_range(shards, index) for index in range(len(shards)))
    unsent = range(0) if on_gpu else max(options, key=kept)
    return GradientBuffer(plan.spans, shards, dtype, _on_meta, unsent, on_host=not on_gpu)


def _on_meta(numel: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(numel, dtype=dtype, device="meta")
