"""A trace of what ran where, and the search for races in it.

A *timeline* is a stream or a host thread: its own work runs in order. Work on two timelines is
ordered only by a chain of waits, which vector clocks follow. So a race is found whether or not it
would have gone wrong on that run. A time is a position in the trace.
"""

from collections import defaultdict
from typing import NamedTuple


class Site(NamedTuple):
    """A call in zerocore's source."""

    file: str
    line: int
    callee: str

    def __str__(self):
        return f"{self.file}:{self.line}:{self.callee}"


class Access(NamedTuple):
    buffer: int
    start: int  # Addresses.
    stop: int
    writes: bool


class Work(NamedTuple):
    timeline: str
    thread: str  # It starts after all that this thread has done or waited for.
    accesses: list[Access]
    what: str


class Mark(NamedTuple):
    """A point on a timeline that can be waited for."""

    timeline: str


class Wait(NamedTuple):
    timeline: str
    mark: int
    sites: frozenset[Site]  # The calls that led to it.


class Allocation(NamedTuple):
    """Device memory. Any that was freed by this stream may come back here at once."""

    buffer: int
    stream: str
    what: str


class Hold(NamedTuple):
    """`record_stream`: the allocator will not reuse the buffer until the stream is done with it."""

    buffer: int
    stream: str
    sites: frozenset[Site]


class Free(NamedTuple):
    buffer: int
    stream: str  # That allocated it.


class RaceError(AssertionError):
    pass


def check(trace, without=None):
    """Raise at the first race. The call at the site `without` is taken to do nothing."""
    checker = _Checker()
    for checker.now, entry in enumerate(trace, start=1):
        if without not in getattr(entry, "sites", ()):
            getattr(checker, type(entry).__name__.lower())(entry)


class _Checker:
    def __init__(self):
        self.now = 0
        # For each timeline, how far it knows each other one to have come.
        self._clocks = defaultdict(lambda: defaultdict(int))
        self._marks = {}
        self._seen_by_host = defaultdict(int)
        self._uses = defaultdict(lambda: defaultdict(dict))  # By buffer, timeline and access.
        self._holds = set()
        self._freed = defaultdict(list)  # By stream: other streams' last uses of its free memory.

    def work(self, work):
        clock = self._clocks[work.timeline]
        _join(clock, self._clocks[work.thread])
        clock[work.timeline] = self.now
        for access in work.accesses:
            uses = self._uses[access.buffer]
            for timeline, earlier in uses.items():
                for other, (time, what) in earlier.items() if timeline != work.timeline else ():
                    if time > clock[timeline] and _conflict(access, other):
                        raise RaceError(
                            f"{work.what} on {work.timeline} {_verb(access)}s memory that "
                            f"{what} on {timeline} may still {_verb(other)}."
                        )
            uses[work.timeline][access] = self.now, work.what

    def mark(self, mark):
        self._marks[self.now] = self._clocks[mark.timeline].copy()

    def wait(self, wait):
        _join(self._clocks[wait.timeline], self._marks[wait.mark])
        if wait.timeline.endswith("thread"):
            _join(self._seen_by_host, self._marks[wait.mark])

    def allocation(self, allocation):
        buffer, stream, what = allocation
        clock = self._clocks[stream]
        for timeline, time, use in self._freed.pop(stream, ()):
            if time > clock[timeline]:
                raise RaceError(
                    f"{what} on {stream} may get freed memory that {use} on {timeline} still uses."
                )
        everything = Access(buffer, 0, 2**64, writes=True)
        self._uses[buffer][stream][everything] = clock[stream], f"the work before {what}"

    def hold(self, hold):
        self._holds.add((hold.buffer, hold.stream))

    def free(self, free):
        for timeline, uses in self._uses.pop(free.buffer, {}).items():
            time, what = max(uses.values())
            if (free.buffer, timeline) not in self._holds and time > self._seen_by_host[timeline]:
                self._freed[free.stream].append((timeline, time, what))


def _join(clock, other):
    for timeline, time in other.items():
        if time > clock[timeline]:
            clock[timeline] = time


def _conflict(first, second):
    overlap = first.start < second.stop and second.start < first.stop
    return overlap and (first.writes or second.writes)


def _verb(access):
    return "write" if access.writes else "read"
