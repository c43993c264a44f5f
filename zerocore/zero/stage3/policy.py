"""When buckets are unsharded, prefetched and resharded. Pure, so that the planner drives it too.

Forward: a bucket stays until the module call that needed it returns. Backward: buckets are asked
for as autograd needs them, and those of the two most recent units stay. Prefetching follows the
order of the pass before, and runs a unit ahead. A bucket that is soon needed again keeps its
all-gather's output when it is resharded; see reuse.py.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

from zerocore.config import Config
from zerocore.zero.stage3.reuse import PassKind, ReusePolicy

_UNITS_KEPT_IN_BACKWARD = 2
_MOST_PREFETCHES = 2  # Unless the next unit has more buckets.


class Unshardable(Protocol):
    """What the policy does to a bucket. zero/bucket.py documents each."""

    @property
    def is_unsharded(self) -> bool: ...
    def unshard(self, backward: bool) -> None: ...
    def wait_for_unshard(self) -> None: ...
    def reshard(self, keep: bool) -> None: ...
    def drop_kept(self) -> None: ...


class PrefetchLimits(NamedTuple):
    """How many elements may be on their way."""

    usual: int  # 0 turns prefetching off.
    for_next_unit: int


class _Visit(NamedTuple):
    """Tells apart the times that a pass unshards one bucket, as it does a tied embedding's."""

    backward: bool
    number: int


@dataclass(eq=False)
class _Usage:
    bucket: weakref.ref[Unshardable]
    unit: Hashable  # The same for buckets that are needed together.
    numel: int
    limits: PrefetchLimits | None  # None: prefetching is never worth it.
    reuse: ReusePolicy | None  # Likewise.
    # What came next in the last pass. Only a hint.
    successors: dict[_Visit, tuple[weakref.ref[Unshardable], _Visit]] = field(default_factory=dict)

    def drop_kept(self) -> None:
        if (bucket := self.bucket()) is not None:
            bucket.drop_kept()


def prefetch_limits(config: Config, bucket_numels: Iterable[int]) -> PrefetchLimits:
    """The limits for an engine with these sharded buckets."""
    zero = config.zero_optimization
    room = max(0, zero.stage3_max_live_parameters - max(bucket_numels, default=0))
    # From a disk only the next unit is, since the shard after it is being read meanwhile.
    usual = 1 if zero.offload_param.device == "nvme" else room
    return PrefetchLimits(min(zero.stage3_prefetch_bucket_size, room, usual), room)


class UnshardPolicy:
    """Follows module calls and uses of buckets, and unshards and reshards them in time."""

    def __init__(self) -> None:
        # Hints about the next pass, until it ends.
        self.is_inference = self.update_follows = False
        self._usages: weakref.WeakKeyDictionary[Unshardable, _Usage] = weakref.WeakKeyDictionary()
        self._calls: list[tuple[Hashable, list[Unshardable]]] = []  # Each with what it keeps.
        self._in_call: set[Unshardable] = set()
        self._recent: dict[Unshardable, None] = {}  # Used in this backward, oldest first.
        self._in_graph: set[Unshardable] = set()  # Recent ones that must wait for a gradient.
        self._prefetched: set[Unshardable] = set()
        self._visits: Counter[tuple[Unshardable, bool]] = Counter()  # In this pass.
        self._last: tuple[Unshardable, _Visit] | None = None
        self._reuses: set[ReusePolicy] = set()  # Of the engines in this pass.
        self._last_reuse: ReusePolicy | None = None

    def add(
        self,
        bucket: Unshardable,
        unit: Hashable,
        numel: int,
        limits: PrefetchLimits | None,
        reuse: ReusePolicy | None = None,
    ) -> None:
        """Manage a bucket until `remove`."""
        self._usages[bucket] = _Usage(weakref.ref(bucket), unit, numel, limits, reuse)

    def remove(self, bucket: Unshardable) -> None:
        """Undo `add`."""
        self.done_with(bucket)
        del self._usages[bucket]

    def enter(self, unit: Hashable) -> None:
        """Begin a module call. If it is the call of `unit`, it keeps all of that unit's buckets."""
        self._calls.append((unit, []))

    def leave(self) -> None:
        """End the innermost module call."""
        for bucket in self._calls.pop()[1]:
            self._in_call.remove(bucket)
            self._reshard_if_idle(bucket)

    def is_in_call(self, bucket: Unshardable) -> bool:
        """Whether a module call that has not returned keeps the bucket unsharded."""
        return bucket in self._in_call

    def use(self, bucket: Unshardable, backward: bool) -> None:
        """Have a bucket unsharded now."""
        usage = self._usages[bucket]
        if not bucket.is_unsharded and usage.reuse is not None:
            self._note_use(usage, usage.reuse, backward)
        if backward:
            self._keep_for_backward(bucket)
        if self._calls and bucket not in self._in_call:
            own_call = (kept for unit, kept in self._calls if unit == usage.unit)
            next(own_call, self._calls[-1][1]).append(bucket)
            self._in_call.add(bucket)
        if not bucket.is_unsharded:
            self._make_room(usage)
            bucket.unshard(backward)
            bucket.wait_for_unshard()
            if usage.limits is not None:
                self._prefetch_after(bucket, usage.limits, backward)

    def keep_until_gradient(self, bucket: Unshardable) -> None:
        """Exempt a bucket from the limit on recent units, until `done_with`."""
        self._in_graph.add(bucket)

    @contextmanager
    def exempting(self, buckets: Iterable[Unshardable]) -> Iterator[None]:
        """The same, for a block."""
        added = set(buckets) - self._in_graph
        self._in_graph |= added
        try:
            yield
        finally:
            self._in_graph -= added

    def done_with(self, bucket: Unshardable) -> None:
        """Reshard a bucket that backward is not expected to need again."""
        self._recent.pop(bucket, None)
        self._in_graph.discard(bucket)
        self._reshard_if_idle(bucket)

    def end_backward(self) -> None:
        """Reshard what backward unsharded."""
        for bucket in list(self._recent):
            self.done_with(bucket)

    def end_pass(self) -> None:
        """Drop what was prefetched in vain."""
        while self._prefetched:
            self._reshard_if_idle(self._prefetched.pop())
        if self._last is not None and self._last[0] in self._usages:
            self._usages[self._last[0]].successors.pop(self._last[1], None)
        self._last = None
        self._visits.clear()
        while self._reuses:
            self._reuses.pop().end_pass()
        self.is_inference = self.update_follows = False

    def _note_use(self, usage: _Usage, reuse: ReusePolicy, backward: bool) -> None:
        if self._last_reuse is not None and self._last_reuse is not reuse:
            self._last_reuse.make_way()
        self._last_reuse = reuse
        self._reuses.add(reuse)
        if backward:
            reuse.use(usage, PassKind.LAST_BACKWARD if self.update_follows else PassKind.BACKWARD)
        else:
            reuse.use(usage, PassKind.INFERENCE if self.is_inference else PassKind.FORWARD)

    def _make_room(self, usage: _Usage) -> None:
        if usage.reuse is not None:
            live = map(self._usages.get, chain(self._in_call, self._recent, self._prefetched))
            usage.reuse.make_room(each for each in live if each and each.reuse is usage.reuse)

    def _keep_for_backward(self, bucket: Unshardable) -> None:
        was_recent = self._recent.pop(bucket, True) is None
        self._recent[bucket] = None
        if not was_recent:
            newest_first = dict.fromkeys(self._usages[each].unit for each in reversed(self._recent))
            kept = list(newest_first)[:_UNITS_KEPT_IN_BACKWARD]
            for each in [each for each in self._recent if self._usages[each].unit not in kept]:
                if each not in self._in_graph:
                    self.done_with(each)

    def _reshard_if_idle(self, bucket: Unshardable) -> None:
        if bucket in self._in_call or bucket in self._recent:
            return
        usage = self._usages.get(bucket)
        if bucket.is_unsharded and usage and usage.reuse and usage.reuse.keeps(usage):
            bucket.reshard(keep=True)
            self._make_room(usage)
        else:
            bucket.reshard(keep=False)

    def _prefetch_after(self, bucket: Unshardable, limits: PrefetchLimits, backward: bool) -> None:
        visit = _Visit(backward, self._visits[bucket, backward])
        self._visits[bucket, backward] += 1
        if self._last is not None and self._last[0] in self._usages:
            self._usages[self._last[0]].successors[self._last[1]] = weakref.ref(bucket), visit
        self._last = bucket, visit
        self._prefetched.discard(bucket)

        upcoming: dict[Unshardable, None] = {}
        units, numel = {self._usages[bucket].unit}, 0
        for successor in self._successors(bucket, visit) if limits.usual else ():
            usage = self._usages[successor]
            units.add(usage.unit)
            is_next = len(units) <= 2 and numel + usage.numel <= limits.for_next_unit
            has_room = numel < limits.usual and len(upcoming) < _MOST_PREFETCHES
            if successor in upcoming or not (is_next or has_room):
                break
            upcoming[successor] = None
            numel += usage.numel
        # Wrong guesses go at once, or a model that takes a new path would fill the memory.
        for wrong in self._prefetched.difference(upcoming):
            self._reshard_if_idle(wrong)
        self._prefetched = set(upcoming)
        self._make_room(self._usages[bucket])
        for each in upcoming:
            each.unshard(backward)

    def _successors(self, bucket: Unshardable, visit: _Visit) -> Iterator[Unshardable]:
        backward = visit.backward
        while visit in (known := self._usages[bucket].successors):
            reference, visit = known[visit]
            successor = reference()
            if successor is None or successor not in self._usages or visit.backward != backward:
                return
            yield (bucket := successor)
