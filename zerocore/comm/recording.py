"""Remembering the collectives of a pass, so that one round can launch them all. Pure.

Note [Recorded passes]
----------------------
A negotiated pass leaves its sequence of tasks, which is the same on all ranks. Once the passes that
begin with some task have repeated one sequence, the next round that chooses that task begins a
*replay* of it, in which there are no messages:

* A rank that asks for a later task first launches those before it, without asking for them: it
  sends zeros to a reduce-scatter, and drops the result of an all-gather.
* A rank that needs anything else, be it a task out of sequence or the end of the pass, first
  launches all that is left. So does one that is only serving.
* Its next message reports where it did otherwise than was recorded.

So ranks that leave the sequence get the right result, at the cost of some idle collectives. A
sequence that they keep leaving is dropped, and must repeat for longer before it is trusted again.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

#: In a report, for a task that the rank did not ask for.
NOT_ASKED = -1

_MOST_SEQUENCES = 16
_LEAST_REPEATS, _MOST_REPEATS = 2, 256
# A replay that fits earns one, up to this many, and one that does not costs all of them.
_FULL_TRUST = 4


@dataclass(frozen=True)
class Entry:
    """One task of a sequence."""

    task: str
    size: int  # How many ranks it has.
    bits: int = field(compare=False)  # What they sent with their requests, or-ed.
    local: Any = field(compare=False)  # How this rank launches it; None if it has no part.


@dataclass
class _History:
    entries: Sequence[Entry]
    repeats: int = 0
    needed: int = _LEAST_REPEATS
    trust: int = 0


class Recordings:
    """The last sequence for each way that a pass begins. All ranks tell it the same things."""

    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}

    def record(self, start: Hashable, entries: Sequence[Entry]) -> None:
        """Note a pass that was negotiated."""
        history = self._histories.pop(start, None) or _History(entries)
        history.repeats = history.repeats + 1 if history.entries == entries else 1
        history.entries = entries
        self._histories[start] = history
        if len(self._histories) > _MOST_SEQUENCES:
            del self._histories[next(iter(self._histories))]

    def trusted(self, start: Hashable) -> Sequence[Entry] | None:
        """The sequence to replay, if there is one."""
        history = self._histories.get(start)
        return history.entries if history and history.repeats >= history.needed else None

    def has_task(self, task: str) -> bool:
        """Whether some sequence has it."""
        histories = self._histories.copy().values()  # The garbage collector may be asking.
        return any(entry.task == task for each in histories for entry in each.entries)

    def judge(self, start: Hashable, did_fit: bool) -> None:
        """Note how a replay went."""
        if start not in self._histories:
            return  # It was forgotten meanwhile.
        history = self._histories[start] = self._histories.pop(start)
        if did_fit:
            history.trust = min(history.trust + 1, _FULL_TRUST)
            if history.trust == _FULL_TRUST:
                history.needed = _LEAST_REPEATS
        elif history.trust == _FULL_TRUST:
            history.trust = 0
        else:
            history.trust = history.repeats = 0
            history.needed = min(2 * history.needed, _MOST_REPEATS)


class Replay:
    """One rank's way through a sequence."""

    def __init__(self, start: Hashable, entries: Sequence[Entry]) -> None:
        self.start, self.entries = start, entries
        #: This rank's bits, or NOT_ASKED, by index, where they are not the recorded ones.
        self.report: dict[int, int] = {}
        self.launched = 0

    def is_ahead(self, task: str) -> bool:
        """Whether `task` has yet to be launched."""
        entries = self.entries
        return any(entries[index].task == task for index in range(self.launched, len(entries)))

    def advance(self, task: str | None = None, bits: int = 0) -> Iterator[tuple[Entry, bool]]:
        """This rank's entries up to `task`, or to the end, and whether it asked for each."""
        while self.launched < len(self.entries):
            index, entry = self.launched, self.entries[self.launched]
            self.launched += 1
            if entry.local is not None:
                is_asked = entry.task == task
                if not is_asked or bits != entry.bits:
                    self.report[index] = bits if is_asked else NOT_ASKED
                yield entry, is_asked
                if is_asked:
                    return

    def outcome(self, reports: Iterable[tuple[int, Mapping[int, int]]]) -> list[int]:
        """Each entry's bits over all ranks, or NOT_ASKED, from reports and their ranks' numbers."""
        silent = [entry.size for entry in self.entries]
        found = [NOT_ASKED] * len(self.entries)
        for count, report in reports:
            for index, bits in report.items():
                silent[index] -= count
                if bits != NOT_ASKED:
                    found[index] = max(found[index], 0) | bits
        return [
            max(bits, 0) | entry.bits if ranks else bits
            for entry, ranks, bits in zip(self.entries, silent, found, strict=True)
        ]
