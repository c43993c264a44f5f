"""What the engine holds for a while: gathered weights, and gradients on their way to the owner.

This plays the policies of zero/residency.py, zero/reduction.py and zero/outbox.py over a trace's
marks, in bytes.
"""

from collections import Counter, deque
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch

from zerocore.config import Config
from zerocore.memory.model_state import ModelState, gradient_width, owned_numel
from zerocore.memory.tracing import Event, Mark
from zerocore.zero.outbox import PACK_AT_ONCE
from zerocore.zero.plan import BucketPlan
from zerocore.zero.reduction import MOST_LANDING_BUCKETS, MOST_WAITING_BUCKETS
from zerocore.zero.residency import MOST_PREFETCHES, UNITS_KEPT_IN_BACKWARD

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
    gathers = _Gathers(state, config, prefetches=not shares_memory)
    reductions = _Reductions(state, config, gathers, shares_memory)
    for mark in marks:  # Prefetching follows the order of the step before.
        gathers.play(mark)
    gathers.end_backward()

    count = min(accumulation_steps, DISTINCT_MICRO_BATCHES)
    window = []
    for micro_batch in range(count):
        reductions.is_reducing = config.zero_optimization.stage >= 2 or micro_batch == count - 1
        rows = []
        for position, mark in enumerate(marks):
            gathers.play(mark)
            reductions.peak = reductions.now()
            if mark.event is Event.GRADIENT:
                reductions.arrive(mark.name)
            if position == len(marks) - 1:
                reductions.dispatch_rest()
            rows.append((reductions.peak, reductions.now()))
        gathers.end_backward()
        window.append(rows)
    return np.array(window, dtype=np.float64)


class _Gathers:
    """Which buckets, by index, are whole on the device."""

    def __init__(self, state: ModelState, config: Config, prefetches: bool) -> None:
        self._buckets = buckets = state.buckets
        self._index_of = {
            name: index
            for index, bucket in enumerate(buckets)
            if bucket.sharding.releases
            for entry in bucket.entries
            for name in (entry.name, *entry.aliases)
        }
        self._units = {i: buckets[i].entries[0].unit for i in sorted(self._index_of.values())}
        self._needs: dict[str | None, list[int]] = {}
        for index, unit in self._units.items():
            self._needs.setdefault(unit, []).append(index)
        for name, index in self._index_of.items():
            self._needs.setdefault(name.rpartition(".")[0], []).append(index)

        zero = config.zero_optimization
        largest = max((buckets[index].numel for index in self._units), default=0)
        budget = min(zero.stage3_prefetch_bucket_size, zero.stage3_max_live_parameters - largest)
        offloads = zero.offload_param.device == "cpu"
        self._budget = budget if prefetches or offloads else 0
        self._successors: dict[tuple[int | None, bool], int] = {}
        self._frames: list[tuple[str, list[int]]] = []
        self._bound: set[int] = set()
        self._recent: dict[int, None] = {}
        self._prefetched: set[int] = set()
        self._last: int | None = None
        self._is_backward = False

    @property
    def size(self) -> int:
        buckets = (self._buckets[index] for index in self._bound | self._prefetched)
        # A lone rank computes with the shard itself, if that is on the device.
        copies = (b for b in buckets if b.sharding.weight_shards > 1 or b.offload.weights)
        return sum(bucket.numel * bucket.dtype.itemsize for bucket in copies)

    def play(self, mark: Mark) -> None:
        if mark.event is Event.ENTER:
            self._frames.append((mark.name, []))
            for index in self._needs.get(mark.name, ()):
                self._use(index)
        elif mark.event is Event.LEAVE:
            for index in self._frames.pop()[1]:
                self._release_if_idle(index)
        elif mark.event is Event.BACKWARD:
            self._prefetched, self._last, self._is_backward = set(), None, True
        elif mark.name in self._index_of:
            self._use(self._index_of[mark.name])

    def done_with(self, index: int) -> None:
        self._recent.pop(index, None)
        self._release_if_idle(index)

    def end_backward(self) -> None:
        self._bound, self._recent, self._prefetched = set(), {}, set()
        self._last, self._is_backward = None, False

    def _use(self, index: int) -> None:
        if self._is_backward:
            self._recent.pop(index, None)
            self._recent[index] = None
            newest_first = dict.fromkeys(self._units[each] for each in reversed(self._recent))
            kept = list(newest_first)[:UNITS_KEPT_IN_BACKWARD]
            for each in [each for each in self._recent if self._units[each] not in kept]:
                self.done_with(each)
        if self._frames and not self._is_held(index):
            owners = (held for name, held in self._frames if name == self._units[index])
            next(owners, self._frames[-1][1]).append(index)
        if index not in self._bound:
            self._bound.add(index)
            self._prefetch_after(index)

    def _prefetch_after(self, index: int) -> None:
        self._successors[self._last, self._is_backward] = index
        self._last = index
        budget = self._budget
        upcoming: list[int] = []
        while budget > 0 and len(upcoming) < MOST_PREFETCHES:
            if (index, self._is_backward) not in self._successors:
                break
            index = self._successors[index, self._is_backward]
            budget -= self._buckets[index].numel
            upcoming.append(index)
        self._prefetched = set(upcoming)

    def _is_held(self, index: int) -> bool:
        return any(index in held for _, held in self._frames)

    def _release_if_idle(self, index: int) -> None:
        if index not in self._recent and not self._is_held(index):
            self._bound.discard(index)


class _Reductions:
    """The gradients that have left autograd and not yet reached their shard."""

    def __init__(
        self, state: ModelState, config: Config, gathers: _Gathers, shares_memory: bool
    ) -> None:
        self.is_reducing = True
        self.peak = (0, 0, 0)
        self._buckets, self._config, self._gathers = state.buckets, config, gathers
        self._shares_memory, self._on_gpu = shares_memory, state.on_gpu
        trained = {i: bucket for i, bucket in enumerate(state.buckets) if bucket.is_trained}
        self._places = {
            entry.name: (index, span)
            for index, bucket in trained.items()
            for entry, span in zip(bucket.entries, bucket.spans, strict=True)
        }
        self._unsent = {i: range(0) if state.on_gpu else _unsent(b) for i, b in trained.items()}
        largest = max((bucket.numel for bucket in trained.values()), default=0)
        self._most_waiting = MOST_WAITING_BUCKETS * largest
        self._waiting: dict[int, list[int]] = {}  # The lengths of the gradients that have arrived.
        self._unpacked: Counter[int] = Counter()  # The bytes of those that are not yet staged.
        self._own: Counter[int] = Counter()  # The bytes of those that reach into the unsent range.
        self._staged: dict[int, int] = {}
        self._summed: set[int] = set()
        self._summed_bytes = 0
        self._filled: set[int] = set()
        self._in_flight = 0
        self._sum_to_come = 0  # What finishing the reduction in flight will allocate.
        self._landing: deque[int] = deque(maxlen=MOST_LANDING_BUCKETS + 1)

    def now(self, gradients: int = 0, buffers: int = 0) -> tuple[int, int, int]:
        """The columns of `Held`, with some bytes more."""
        gradients += self._summed_bytes + sum(self._unpacked.values())
        buffers += self._in_flight + self._gathers.size + sum(self._staged.values())
        return gradients, buffers, sum(self._landing)

    def arrive(self, name: str) -> None:
        """Take a gradient, which the trace counts for the length of this call."""
        index, span = self._places[name]
        bucket, numel = self._buckets[index], len(span)
        size = numel * bucket.dtype.itemsize
        is_own = _meets(span, self._unsent[index])
        self._own[index] += size * is_own
        is_early = numel >= PACK_AT_ONCE and not self._on_gpu and not is_own
        packs_at_once = is_early and self.is_reducing and index not in self._summed
        if packs_at_once:
            self._staged[index] = self._sent_numel(index) * self._wire_width(index)
            self._reach()
        self._waiting.setdefault(index, []).append(numel)
        if len(self._waiting[index]) == len(bucket.entries):
            self._dispatch(index, last_gradient=size)
            return
        if sum(map(sum, self._waiting.values())) > self._most_waiting:
            self._dispatch(max(self._waiting, key=lambda i: (i != index, sum(self._waiting[i]))))
        if not packs_at_once:
            self._unpacked[index] += size

    def dispatch_rest(self) -> None:
        for index in sorted(self._waiting, reverse=True):
            self._dispatch(index)
        self._reach(buffers=self._sum_to_come)

    def _dispatch(self, index: int, last_gradient: int = 0) -> None:
        bucket, config = self._buckets[index], self._config
        wire_width = self._wire_width(index)
        staged = self._sent_numel(index) * wire_width
        local_sum = bucket.numel * gradient_width(bucket, config)
        own = self._own.pop(index, 0)
        self._gathers.done_with(index)
        self._staged.pop(index, None)
        is_summed = index in self._summed
        self._reach(buffers=local_sum if is_summed or not self.is_reducing else staged)
        del self._waiting[index], self._unpacked[index]
        if not self.is_reducing:
            self._summed.add(index)
            self._summed_bytes += 0 if is_summed else local_sum
            return
        if is_summed:
            own = bucket.numel * wire_width - staged
            self._reach(-last_gradient, staged + own)
            self._summed.remove(index)
            self._summed_bytes -= local_sum

        owned = owned_numel(bucket) * wire_width
        uses_backend = len(bucket.sharding.ranks) > 1 and not self._shares_memory
        is_scattered = uses_backend and bucket.sharding.state_shards > 1
        transfer = staged + own + is_scattered * (owned if self._on_gpu else staged)
        summed = 0
        if bucket.offload.gradient:
            if not self._on_gpu:  # The ranks' parts are added up before they leave.
                owned = summed = owned_numel(bucket) * gradient_width(bucket, config)
            # Only a first gradient of the right dtype lands in place.
            fits = summed or wire_width == gradient_width(bucket, config)
            self._landing.append(0 if fits and index not in self._filled else owned)
            self._filled.add(index)
        if uses_backend and config.zero_optimization.overlap_comm:
            self._reach(-last_gradient, transfer + self._sum_to_come)
            self._in_flight, self._sum_to_come = transfer, summed
        else:
            self._reach(-last_gradient, transfer + max(summed, self._sum_to_come))
            self._in_flight = self._sum_to_come = 0

    def _sent_numel(self, index: int) -> int:
        return self._buckets[index].numel - len(self._unsent[index])

    def _wire_width(self, index: int) -> int:
        wire = self._config.communication_data_type
        return (getattr(torch, wire) if wire else self._buckets[index].dtype).itemsize

    def _reach(self, gradients: int = 0, buffers: int = 0) -> None:
        self.peak = max(self.peak, self.now(gradients, buffers), key=lambda held: sum(held[:2]))


def _unsent(bucket: BucketPlan) -> range:
    """The range that a CPU rank does not stage, on the rank where that keeps most gradients."""
    sharding = bucket.sharding
    if sharding.state_shards < len(sharding.ranks):
        return range(0)
    owned = (sharding.owned(bucket.numel, rank) for rank in sharding.ranks)
    return max(owned, key=lambda own: sum(len(span) for span in bucket.spans if _meets(span, own)))


def _meets(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
