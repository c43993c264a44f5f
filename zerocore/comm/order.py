"""When each collective is launched: in one order on all ranks, whatever path each takes.

Note [Rounds]
-------------
A rank that needs its peers sends one message on the host and receives everyone's. That is a
*round*. All ranks act on the messages of the highest priority, and the others send theirs again:

1. A *task*, such as one bucket's all-gather, is launched by all of its ranks, whether they asked
   for it or not. Of tasks that have a rank in common, the one that comes first in an ordinary pass
   is launched, so a rank that skipped a block waits until the others have caught up. Tasks on
   disjoint ranks are launched together, or some ranks would go ahead into a collective of the
   model's own, where they cannot serve the rest.
2. The *end of a pass* is reached once no rank has a task of that pass left.
3. An `all_gather_object` needs all ranks. If all wait in different calls, all raise.

Round k holds each rank's k-th message, so the order depends on the program and never on timing.
A pass that repeats itself needs no round for each task; see Note [Recorded passes].
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from zerocore.comm.channel import Channel, by_rank
from zerocore.comm.kept import KeptOutputs
from zerocore.comm.recording import NOT_ASKED, Entry, Recordings, Replay
from zerocore.comm.world import Ranks, name_ranks
from zerocore.errors import RankLostError, RankMismatchError
from zerocore.phases import phase

#: Launches a task. It is told whether this rank asked, and the payloads of the ranks that take an
#: active part: those that asked, or in a replay all, with None.
Launch = Callable[[bool, Mapping[int, Any]], None]

_ALL_RANKS = -1  # Every bit is set.


class Priority(IntEnum):
    """Kinds of message, the most urgent first."""

    FORWARD_TASK = 0
    FORWARD_END = 1  # So no gradient reaches a rank that has yet to call `zero_grad`.
    POLL = 2
    BACKWARD_TASK = 3
    BACKWARD_END = 4
    OBJECTS = 5


class Pass(IntEnum):
    """What a rank asks for a task in."""

    NONE = 0  # Then it begins no recording.
    TRAINING_FORWARD = 1
    INFERENCE_FORWARD = 2
    BACKWARD = 3


class Message(NamedTuple):
    """What one rank says in one round."""

    priority: int
    call: str  # What the rank is doing, in the user's words.
    payload: Any = None
    task: str = ""
    position: int = 0  # Orders the tasks of one priority.
    members: int = 0  # A bit for each rank of the task.
    bits: int = 0
    in_pass: int = Pass.NONE
    reason: str = ""  # For the call, to show if the ranks' calls differ.
    report: Mapping[int, int] | None = None  # Of the replay since the last round.
    forgets: bool = False  # Whether recordings may name tasks that this rank no longer has.
    keeps: int | None = None  # A digest, if it may begin a pass. See Note [Kept outputs].
    has_lent: bool = False

    @property
    def start(self) -> Hashable:
        """What the passes that this begins are recorded under."""
        return self.task, self.in_pass, self.keeps


class _Task(NamedTuple):
    launch: weakref.WeakMethod[Launch]
    take_bits: weakref.WeakMethod[Callable[[int], None]] | None
    members: int
    everyone: Mapping[int, None]


class _Local(NamedTuple):
    """A task with its object kept alive, since a replay must find it on every rank."""

    launch: Launch
    take_bits: Callable[[int], None] | None
    everyone: Mapping[int, None]


class _Round(NamedTuple):
    priority: int  # The highest.
    launched: list[str]
    messages: list[tuple[Ranks, Message]]
    numbers: Sequence[float]


class Order:
    """One rank's end of the rounds among a channel's ranks; see Note [Rounds]."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.ranks, self.rank = channel.ranks, channel.rank
        self.kept = KeptOutputs()
        self._tasks: dict[str, _Task] = {}
        self._everyone: dict[Ranks, dict[int, None]] = {}
        self._serials = itertools.count()
        self._after_backward: set[Ranks] = set()  # Since the last `all_gather_object`.
        self._in_use: list[object] = []
        self._recordings = Recordings()
        self._first: Message | None = None  # That began the pass, if one is under way.
        self._recorded: list[Entry] | None = None  # Its tasks, unless it cannot be replayed.
        self._replay: Replay | None = None
        self._forgets = False

    def next_serial(self) -> int:
        """A number for naming tasks, the same on all ranks if they all ask at the same points."""
        return next(self._serials)

    def register(
        self,
        task: str,
        ranks: Ranks,
        launch: Launch,
        take_bits: Callable[[int], None] | None = None,
    ) -> None:
        """Take part in `task` whenever one of `ranks` asks, while the methods' object lives.

        `take_bits` gets the or of the requests' bits, at the latest when the pass ends.
        """
        tasks = self._tasks
        if ranks not in self._everyone:
            self._everyone[ranks] = dict.fromkeys(ranks)
        tasks[task] = _Task(
            weakref.WeakMethod(launch, lambda _: tasks.pop(task, None)),
            None if take_bits is None else weakref.WeakMethod(take_bits),
            _ALL_RANKS if len(ranks) == len(self.ranks) else sum(1 << rank for rank in ranks),
            self._everyone[ranks],
        )

    def request(
        self,
        task: str,
        backward: bool,
        position: int,
        in_pass: Pass,
        bits: int = 0,
        payload: Any = None,
    ) -> None:
        """Return once `task` has been launched, serving the peers meanwhile.

        A task that needs a `payload` from its peers is never replayed.
        """
        priority = Priority.BACKWARD_TASK if backward else Priority.FORWARD_TASK
        call, members = "backward" if backward else "forward", self._tasks[task].members
        message = Message(priority, call, payload, task, position, members, bits, in_pass)
        while self._replay is None or not self._replay.is_ahead(task):
            if task in self._play_round(message).launched:
                return
        self._advance_replay(task, bits)

    def begin_pass(self, task: str, in_pass: Pass) -> None:
        """Play the round that a request for `task` would begin a pass with, but launch nothing."""
        backward = in_pass is Pass.BACKWARD
        priority = Priority.BACKWARD_TASK if backward else Priority.FORWARD_TASK
        if self._first is None or self._first.priority != priority:
            call = "backward" if backward else "forward"
            message = Message(priority, call, task=task, in_pass=in_pass)
            while self._play_round(message).priority != priority:
                pass

    def end_pass(self, backward: bool) -> None:
        """Serve the peers until none needs anything more in this pass."""
        priority = Priority.BACKWARD_END if backward else Priority.FORWARD_END
        message = Message(priority, "backward" if backward else "forward")
        while self._play_round(message).priority != priority:
            pass

    def poll(self, call: str, value: Any) -> dict[int, Any]:
        """Serve the peers' forwards, and return the value of each rank that then polls too."""
        message = Message(Priority.POLL, call, value)
        while (outcome := self._play_round(message)).priority != Priority.POLL:
            pass
        polling = [pair for pair in outcome.messages if pair[1].priority == Priority.POLL]
        return by_rank([(ranks, each.payload) for ranks, each in polling])

    def all_gather_object(
        self, call: str, value: Any, timeout: float | None = None, reason: str = ""
    ) -> dict[int, Any]:
        """Serve the peers until all have made the same `call`, and return each rank's value."""
        messages = self._exchange_objects(
            Message(Priority.OBJECTS, call, value, reason=reason), timeout
        ).messages
        return by_rank([(ranks, message.payload) for ranks, message in messages])

    def all_gather_number(self, call: str, number: float) -> Sequence[float]:
        """The same for a number, which takes no work for each rank."""
        return self._exchange_objects(Message(Priority.OBJECTS, call), None, number).numbers

    def barrier(self, call: str, reason: str = "") -> None:
        """Serve the peers until all have made the same `call`."""
        self._exchange_objects(Message(Priority.OBJECTS, call, reason=reason), None)

    def withdraw(self, tasks: Container[str]) -> None:
        """Take back the bits sent for these tasks in a replay that an exception has cut short."""
        if (replay := self._replay) is not None:
            own = [index for index, entry in enumerate(replay.entries) if entry.task in tasks]
            if own and self.channel.failure is None:
                self._advance_replay()
                replay.report.update(dict.fromkeys(own, NOT_ASKED))

    def forget_recordings(self) -> None:
        """Drop them, as this rank has given up some tasks. Its peers follow at the next round."""
        self._recordings, self._recorded, self._forgets = Recordings(), None, True

    def keep_until_next_round(self, buffer: object) -> None:
        """Keep `buffer` alive until the peers have finished launching the current task."""
        self._in_use.append(buffer)

    def _exchange_objects(
        self, message: Message, timeout: float | None, number: float = 0.0
    ) -> _Round:
        while (outcome := self._play_round(message, timeout, number)).priority != Priority.OBJECTS:
            pass
        after_backward, self._after_backward = self._after_backward, set()
        if any(other.call != message.call for _, other in outcome.messages):
            after = {rank for ranks in after_backward for rank in ranks}
            raise RankMismatchError(_describe_mismatch(by_rank(outcome.messages), after))
        return outcome

    def _play_round(
        self, message: Message, timeout: float | None = None, number: float = 0.0
    ) -> _Round:
        if self._replay is not None:
            self._advance_replay()
            message = message._replace(report=self._replay.report or None)
        if self._forgets:
            message, self._forgets = message._replace(forgets=True), False
        if self._first is None and message.in_pass != Pass.NONE:
            message = message._replace(keeps=self.kept.digest())
        if self.kept.take_loans():
            message = message._replace(has_lent=True)
        with phase("communication"):
            values, numbers = self.channel.exchange(message.call, list(message), number, timeout)
        self._in_use.clear()
        messages = [(ranks, Message(*fields)) for ranks, fields in values]
        self._after_backward.update(r for r, m in messages if m.priority == Priority.BACKWARD_END)
        priority = min(other.priority for _, other in messages)
        urgent = [other for _, other in messages if other.priority == priority]
        chosen = disjoint_tasks(urgent)
        first = next((each for each in (*chosen, *urgent) if each.task), None)
        digests = {each.keeps for each in urgent} - {None}
        if len(digests) > 1 or any(other.has_lent for _, other in messages):
            self.kept.epoch += 1
            first = first and first._replace(keeps=0)

        if self._replay is not None:
            self._end_replay(self._replay, messages, priority)
        if any(other.forgets for _, other in messages):
            self._recordings, self._recorded = Recordings(), None
        self._follow_pass(first, priority)
        if self._replay is not None:
            return _Round(priority, [], messages, numbers)
        for each in chosen:
            self._launch(each, [(r, m) for r, m in messages if m.task == each.task])
        return _Round(priority, [each.task for each in chosen], messages, numbers)

    def _follow_pass(self, first: Message | None, priority: int) -> None:
        """Begin a recording or a replay with a pass's first task, and end one with the pass."""
        if first is None:
            if self._first is not None and self._recorded and priority == self._first.priority + 1:
                self._recordings.record(self._first.start, self._recorded)
            self._first = self._recorded = None
        elif self._first is None and first.in_pass != Pass.NONE:
            self._first, start = first, first.start
            entries = self._recordings.trusted(start)
            self._replay, self._recorded = (Replay(start, entries), None) if entries else (None, [])
        elif self._first is not None and priority != self._first.priority:
            self._recorded = None  # A replay must not bring gradients with forward's priority.

    def _launch(self, chosen: Message, askers: list[tuple[Ranks, Message]]) -> None:
        bits, local = 0, None
        for _, message in askers:
            bits |= message.bits
        if (task := self._tasks.get(chosen.task)) and (launch := task.launch()):
            local = _Local(launch, task.take_bits() if task.take_bits else None, task.everyone)
        if chosen.payload is not None:
            self._recorded = None
        if self._recorded is not None:
            size = len(self.ranks) if chosen.members == _ALL_RANKS else chosen.members.bit_count()
            self._recorded.append(Entry(chosen.task, size, bits, local))
        if local is not None:
            payloads = by_rank([(ranks, message.payload) for ranks, message in askers])
            if local.take_bits is not None:
                local.take_bits(bits)
            # Its buffers outlive whatever mode the script is in while it serves.
            with torch.inference_mode(False):
                local.launch(self.rank in payloads, payloads)

    def _advance_replay(self, task: str | None = None, bits: int = 0) -> None:
        assert self._replay is not None
        if self.channel.failure is not None:
            raise RankLostError(self.channel.failure)
        with torch.inference_mode(False):
            for entry, is_asked in self._replay.advance(task, bits):
                entry.local.launch(is_asked, entry.local.everyone)

    def _end_replay(
        self, replay: Replay, messages: list[tuple[Ranks, Message]], priority: int
    ) -> None:
        assert self._first is not None
        self._replay = None
        outcome = replay.outcome((len(ranks), each.report or {}) for ranks, each in messages)
        for entry, bits in zip(replay.entries, outcome, strict=True):
            if bits > 0 and entry.local is not None and entry.local.take_bits is not None:
                entry.local.take_bits(bits)
        needs_more = priority == self._first.priority
        self._recordings.judge(replay.start, did_fit=not needs_more and NOT_ASKED not in outcome)


def disjoint_tasks(messages: Iterable[Message]) -> list[Message]:
    """The earliest task, and each later one that has no rank in common with those before it."""
    chosen, busy = [], 0
    for message in sorted(messages, key=lambda each: each.position):
        if message.members and not message.members & busy:
            chosen.append(message)
            busy |= message.members
    return chosen


def _describe_mismatch(messages: Mapping[int, Message], after_backward: set[int]) -> str:
    ranks_in = defaultdict(list)
    for rank, message in messages.items():
        reason = message.reason or "after backward" * (rank in after_backward)
        ranks_in[f"{message.call} ({reason})" if reason else message.call].append(rank)
    sides = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in ranks_in.items())
    return (
        f"Ranks wait in different calls: {sides}. Every rank must make these calls, in the same "
        "order. Look for a call under `if rank == 0`, or a rank with more batches than another."
    )
