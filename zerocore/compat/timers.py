"""DeepSpeed's named timers. They wait for the device only when they are read."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from zerocore.accelerator import Event, get_accelerator
from zerocore.compat.logs import log_dist
from zerocore.errors import UsageError
from zerocore.memory.breakdown import show_size


class Timer:
    """Intervals on the device's stream, in milliseconds."""

    def __init__(self, name: str) -> None:
        self.name_ = name
        self._start: Event | None = None
        self._unread: deque[tuple[Event, Event]] = deque()
        self._intervals: list[float] = []

    @property
    def started_(self) -> bool:
        return self._start is not None

    def start(self) -> None:
        if self._start is not None:
            raise UsageError(f"The timer {self.name_!r} is running already. Stop it first.")
        self._start = _now()

    def stop(self, reset: bool = False, record: bool = False) -> None:
        """End an interval. With `reset` the earlier ones are forgotten."""
        if (start := self._start) is None:
            raise UsageError(f"The timer {self.name_!r} is not running. Start it first.")
        if reset:
            self.reset()
        self._unread.append((start, _now()))
        self._start = None
        self._read(wait=False)

    def reset(self) -> None:
        self._start = None
        self._unread.clear()
        self._intervals.clear()

    def elapsed(self, reset: bool = True) -> float:
        """The latest interval. A running timer is stopped."""
        return (self._take(reset) or [0.0])[-1]

    def elapsed_total(self, reset: bool = True) -> float:
        """The sum of the intervals. A running timer is stopped."""
        return math.fsum(self._take(reset))

    def mean(self) -> float:
        """The mean interval, without the longest and the shortest tenth."""
        intervals = sorted(self._take(reset=False)) or [0.0]
        cut = round(len(intervals) / 10)
        return statistics.fmean(intervals[cut : len(intervals) - cut])

    def _take(self, reset: bool) -> list[float]:
        if self.started_:
            self.stop()
        self._read(wait=True)
        intervals = self._intervals.copy()
        if reset:
            self.reset()
        return intervals

    def _read(self, wait: bool) -> None:
        while self._unread and (wait or self._unread[0][1].query()):
            start, end = self._unread.popleft()
            end.synchronize()
            self._intervals.append(start.elapsed_time(end))


class SynchronizedWallClockTimer:
    """Timers by name. Calling it gives one, which is made on first use."""

    Timer = Timer

    def __init__(self) -> None:
        self.timers: dict[str, Timer] = {}

    def __call__(self, name: str) -> "Timer":  # type: ignore[valid-type]
        return self.timers.setdefault(name, Timer(name))

    def get_timers(self) -> dict[str, "Timer"]:  # type: ignore[valid-type]
        return self.timers

    @staticmethod
    def memory_usage() -> str:
        device = get_accelerator()
        now, peak = device.memory_allocated(), device.max_memory_allocated()
        return f" | memory: {show_size(now)} (peak {show_size(peak)})"

    def log(
        self,
        names: Iterable[str],
        normalizer: float = 1.0,
        reset: bool = True,
        memory_breakdown: bool = False,
        ranks: Iterable[int] | None = None,
    ) -> None:
        """Log these timers' totals, divided by `normalizer`, by default on the first rank."""
        used = [(name, self.timers[name]) for name in names if name in self.timers]
        parts = [
            f" | {name}: {timer.elapsed_total(reset) / normalizer:.2f}" for name, timer in used
        ]
        memory = self.memory_usage() if memory_breakdown else ""
        log_dist(f"time (ms){''.join(parts)}{memory}", ranks or [0])

    def get_mean(
        self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True
    ) -> dict[str, float]:
        means = {
            name: self.timers[name].mean() / normalizer for name in names if name in self.timers
        }
        for name in means if reset else ():
            self.timers[name].reset()
        return means


def _now() -> Event:
    event = get_accelerator().Event(enable_timing=True)
    event.record()
    return event
