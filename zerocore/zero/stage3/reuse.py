"""Which all-gather outputs are kept for their bucket's next use. Pure, like the unshard policy.

Each pass is expected to repeat the last one of its kind. Backward follows a forward, and another
forward follows that unless an update comes first. An inference forward follows itself.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from itertools import chain
from typing import Protocol

from zerocore.config import Config


class PassKind(Enum):
    """A pass, by what comes after it."""

    FORWARD = auto()
    INFERENCE = auto()
    BACKWARD = auto()
    LAST_BACKWARD = auto()  # Of a window.


# The uses that are expected from a pass's start on, as the passes that they were seen in.
_OUTLOOKS = {
    PassKind.FORWARD: (PassKind.FORWARD, PassKind.BACKWARD, PassKind.FORWARD),
    PassKind.INFERENCE: (PassKind.INFERENCE, PassKind.INFERENCE),
    PassKind.BACKWARD: (PassKind.BACKWARD, PassKind.FORWARD, PassKind.BACKWARD),
    PassKind.LAST_BACKWARD: (PassKind.BACKWARD,),
}


class Keepable(Protocol):
    """What stands for a bucket here."""

    unit: Hashable
    numel: int

    def drop_kept(self) -> None:
        """Let go of the output."""


class ReusePolicy:
    """Decides that for one engine's buckets. Time is counted in elements used."""

    def __init__(self, config: Config) -> None:
        zero = config.zero_optimization
        self._distance = zero.stage3_max_reuse_distance
        self._most_live = zero.stage3_max_live_parameters
        self._units_at_start = 2 if zero.stage3_prefetch_bucket_size else 1
        self._last_uses: dict[PassKind, list[Keepable]] = defaultdict(list)
        self._uses: list[Keepable] | None = None  # Of the pass that is under way.
        self._now = 0
        self._due: dict[Keepable, deque[int]] = {}  # The times of the expected uses.
        self._across_turn: dict[Keepable, int] = {}  # Without a distance, the uses to keep for.
        self._kept: dict[Keepable, int] = {}  # With the time of the next use.

    def use(self, bucket: Keepable, kind: PassKind) -> None:
        """Note that a bucket is being unsharded for use."""
        if self._distance == 0:
            return
        if self._uses is None:
            self._uses = self._begin_pass(kind)
        self._uses.append(bucket)
        self._kept.pop(bucket, None)
        if due := self._due.get(bucket):
            self._now = due.popleft() + bucket.numel

    def keeps(self, bucket: Keepable) -> bool:
        """Whether a bucket that is being resharded keeps its output. If so, it is counted."""
        if not (due := self._due.get(bucket)):
            return False
        if self._distance is None:
            is_soon = self._across_turn.get(bucket) == due[0]
        else:
            is_soon = due[0] - self._now < self._distance
        if is_soon:
            self._kept[bucket] = due[0]
        return is_soon

    def make_room(self, live: Iterable[Keepable]) -> None:
        """Drop what is needed last, until the rest fits beside what is in use or prefetched."""
        if self._kept:
            live = set(live)
            excess = sum(each.numel for each in live.union(self._kept)) - self._most_live
            while excess > 0 and (idle := [each for each in self._kept if each not in live]):
                excess -= (last := max(idle, key=self._kept.__getitem__)).numel
                self._drop([last])

    def make_way(self) -> None:
        """Another engine runs first, to whose peak only a config's distance may add."""
        if self._distance is None:
            self._across_turn = {}
            self._drop(list(self._kept))

    def end_pass(self) -> None:
        """The next use begins another."""
        self._uses = None

    def _begin_pass(self, kind: PassKind) -> list[Keepable]:
        passes = [self._last_uses[each] for each in _OUTLOOKS[kind]]
        self._due, self._now, time = defaultdict(deque), 0, 0
        for bucket in chain(*passes):
            self._due[bucket].append(time)
            time += bucket.numel

        # Those that the pass before expected another kind of pass to need may have to go.
        kept, self._kept = self._kept, {}
        self._across_turn = self._opening(passes[0], 0)
        self._drop([bucket for bucket in kept if not self.keeps(bucket)])

        self._across_turn = {}
        if kind in (PassKind.FORWARD, PassKind.BACKWARD):
            closing = self._opening(passes[0][::-1], 0)
            opening = self._opening(passes[1], sum(bucket.numel for bucket in passes[0]))
            self._across_turn = {each: time for each, time in opening.items() if each in closing}
        uses = self._last_uses[_OUTLOOKS[kind][0]] = []
        return uses

    def _opening(self, uses: Sequence[Keepable], time: int) -> dict[Keepable, int]:
        """The buckets that are live once a pass has begun, with the time of each one's use."""
        times: dict[Keepable, int] = {}
        for bucket in uses:
            if len({bucket.unit, *(each.unit for each in times)}) > self._units_at_start:
                break
            times.setdefault(bucket, time)
            time += bucket.numel
        return times

    def _drop(self, buckets: Iterable[Keepable]) -> None:
        for bucket in buckets:
            self._kept.pop(bucket, None)
            bucket.drop_kept()
