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

A *question* is a task that reads gradients or the like, and comes before all others.

Round k holds each rank's k-th message, so the order of all that changes state depends on the
program and never on timing. A thread stands in for a rank that stays away; see Note [Responder].
A pass that repeats itself needs no round for each task; see Note [Recorded passes].
"""

import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from zerocore.accelerator import get_accelerator
from zerocore.comm.channel import Channel, Received, by_rank
from zerocore.comm.kept import KeptOutputs
from zerocore.comm.messages import (
    Message,
    Pass,
    Priority,
    check_can_meet,
    describe_mismatch,
    disjoint_tasks,
)
from zerocore.comm.recording import NOT_ASKED, Entry, Recordings, Replay
from zerocore.comm.world import Ranks, collectives_launched, name_ranks
from zerocore.errors import DiskError, RankLostError, RankMismatchError, UsageError
from zerocore.interrupts import interrupts
from zerocore.phases import phase
from zerocore.stack import is_in_engine

#: Launches a task. It is told whether this rank asked, and the payloads of the ranks that take an
#: active part: those that asked, or in a replay all, with None.
Launch = Callable[[bool, Mapping[int, Any]], None]

_ALL_RANKS = -1  # Every bit is set.
_LAST = 2**31  # A position.
_CALLED_FOR = "called for"
# How long, and in how many tries, an interrupted rank waits for the signal to reach its peers.
_SIGNAL_SECONDS, _SIGNAL_TRIES = 5.0, 50


class _Task(NamedTuple):
    launch: weakref.WeakMethod[Launch]
    take_bits: weakref.WeakMethod[Callable[[int], None]] | None
    members: int
    everyone: Mapping[int, None]
    only_reads: bool

    def run(self, is_asked: bool, payloads: Mapping[int, Any]) -> None:
        if (launch := self.launch()) is not None:
            launch(is_asked, payloads)

    def give(self, bits: int) -> None:
        if self.take_bits is not None and (take := self.take_bits()) is not None:
            take(bits)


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
        #: Held during a round, and by whatever else changes what a question reads.
        self.lock = threading.RLock()
        self.waits_with: Message | None = None  # While the script is in a round.
        self.is_away = False  # Whether the responder plays the round, and not the script.
        self._script = threading.get_ident()
        self._follows_barrier = False  # Whether that was the script's last round.
        self._was_served = False  # Whether a peer was away in the last round.
        self._is_uneven = False  # Whether one was, since all last ended a backward or met.
        self._has_lent = False  # Since the last round in which none was away.
        self._stream, self._written = get_accelerator().Stream(), get_accelerator().Event()
        self._mismatches = 0  # In a row.
        self._questions: set[str] = set()
        self._tasks: dict[str, _Task] = {}
        self._everyone: dict[Ranks, dict[int, None]] = {}
        self._serials = itertools.count()
        self._after_backward: set[Ranks] = set()  # Since the last `all_gather_object`.
        self._in_use: list[object] = []
        self._recordings = Recordings()
        self._first: Message | None = None  # That began the pass, if one is under way.
        self._recorded: list[Entry] | None = None  # Its tasks, unless it cannot be replayed.
        self._replay: Replay | None = None
        self._in_replay: object = None
        self._forgets = False
        self._fault = ""

    def next_serial(self) -> int:
        """A number for naming tasks, the same on all ranks if they all ask at the same points."""
        return next(self._serials)

    def register(
        self,
        task: str,
        ranks: Ranks,
        launch: Launch,
        take_bits: Callable[[int], None] | None = None,
        only_reads: bool = False,
    ) -> None:
        """Take part in `task` whenever one of `ranks` asks, while the methods' object lives.

        `take_bits` gets the or of the requests' bits, at the latest when the pass ends. If it
        `only_reads`, the responder may launch it.
        """
        if ranks not in self._everyone:
            self._everyone[ranks] = dict.fromkeys(ranks)
        self._tasks[task] = _Task(
            weakref.WeakMethod(launch, lambda _: self._unregister(task)),
            None if take_bits is None else weakref.WeakMethod(take_bits),
            _ALL_RANKS if len(ranks) == len(self.ranks) else sum(1 << rank for rank in ranks),
            self._everyone[ranks],
            only_reads,
        )

    def register_question(self, task: str, answer: Launch) -> None:
        """Register a task of all ranks for `ask`."""
        self.register(task, self.ranks, answer, only_reads=True)
        self._questions.add(task)

    def ask(self, task: str, call: str, question: Any) -> None:
        """Play one round with a question. It may go to another rank's."""
        message = Message(Priority.QUESTION, call, question, task, members=_ALL_RANKS)
        self._play_round(message._replace(is_servable=True))

    def request_last(self, task: str, call: str) -> None:
        """As `request`, for a task of all ranks that waits until none is in a backward."""
        message = Message(Priority.BACKWARD_TASK, call, None, task, _LAST, _ALL_RANKS)
        while task not in self._play_round(message).launched:
            pass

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
        call, local = "backward" if backward else "forward", self._tasks[task]
        fields = priority, call, payload, task, position, local.members, bits, in_pass
        message = Message(*fields, is_servable=local.only_reads)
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
            message = Message(priority, call, task=task, in_pass=in_pass, is_servable=True)
            while self._play_round(message).priority != priority:
                pass

    def end_pass(self, backward: bool, only_read: bool = True) -> None:
        """Serve the peers until none needs anything more in this pass.

        Unless this rank `only_read` in it, the peers' scripts must have come as far.
        """
        priority = Priority.BACKWARD_END if backward else Priority.FORWARD_END
        message = Message(priority, "backward" if backward else "forward", is_servable=only_read)
        while (outcome := self._play_round(message)).priority != priority:
            pass
        if not backward:  # After a backward `step` raises, on the model-parallel peers too.
            _raise_faults(outcome)

    def report_fault(self, reason: str) -> None:
        """Have all ranks raise when they next meet, as this one could not read its shard."""
        self._fault = reason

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

    def exchange(self, call: str, value: Any, number: float) -> Received:
        """A value, which should mostly be the same on all ranks, and a number, in one round."""
        outcome = self._exchange_objects(Message(Priority.OBJECTS, call, value), None, number)
        return Received([(r, message.payload) for r, message in outcome.messages], outcome.numbers)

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

    # For the threads of Note [Responder] and Note [Stalls]

    def note_barrier(self) -> None:
        """The script's call of the engine may now write to shards, until it returns."""
        with self.lock:
            self._script, self._follows_barrier = threading.get_ident(), True

    def note_written(self) -> None:
        """All that the responder may read has been queued on the current stream."""
        self._written.record()

    def script_frame(self) -> FrameType | None:
        """Where the thread is that calls the engine."""
        return sys._current_frames().get(self._script)

    @property
    def place_in_replay(self) -> str | None:
        """How far this rank has come, in words, if a replay is under way."""
        replay, first = self._replay, self._first
        if replay is None or first is None:
            return None
        return f"{first.call}, after {replay.launched} of its {len(replay.entries)} collectives"

    def call_for_peers(self, round_number: int) -> None:
        """Have the responders of the ranks that are away play this round."""
        self.channel.store.set(_CALLED_FOR, str(round_number))

    def is_called_for(self, round_number: int) -> bool:
        """Whether a peer has done so."""
        return self.channel.store.add(_CALLED_FOR, 0) == round_number

    def serve_while_away(self, rounds: int, blocked_in: str | None = None) -> bool:
        """Play the round after the first `rounds`, unless the script has or is in the way."""
        if not self.lock.acquire(blocking=False):
            return False
        try:
            may_write = self._follows_barrier and is_in_engine(self.script_frame())
            if may_write or self.channel.rounds != rounds or self._replay is not None:
                return False
            self.is_away = True
            call, launched = blocked_in or "its script", blocked_in and collectives_launched()
            # The script's own stream may be waiting for the rank that asks.
            with get_accelerator().stream(self._stream):
                self._written.wait()
                self._play_round(Message(Priority.AWAY, call, launched, is_servable=True))
            self._stream.synchronize()
            return True
        finally:
            self.is_away = False
            self.lock.release()

    def _unregister(self, task: str) -> None:
        self._questions.discard(task)
        self._tasks.pop(task, None)
        if self._recordings.has_task(task) or any(e.task == task for e in self._recorded or ()):
            self.forget_recordings()

    def _exchange_objects(
        self, message: Message, timeout: float | None, number: float = 0.0
    ) -> _Round:
        message = message._replace(is_interrupted=interrupts.is_interrupted)
        while True:
            outcome = self._play_round(message, timeout, number)
            if outcome.priority == Priority.OBJECTS and not self._awaits_signals(message, outcome):
                break
        after_backward, self._after_backward = self._after_backward, set()
        _raise_faults(outcome)
        if any(other.call != message.call for _, other in outcome.messages):
            after = {rank for ranks in after_backward for rank in ranks}
            raise RankMismatchError(describe_mismatch(by_rank(outcome.messages), after))
        return outcome

    def _awaits_signals(self, own: Message, outcome: _Round) -> bool:
        """Whether to try again, since some ranks have yet to run a handler; see Note [Signals]."""
        calls = {(other.call, other.is_interrupted) for _, other in outcome.messages}
        is_early = len(calls) > 1 and any(is_interrupted for _, is_interrupted in calls)
        if not is_early or self._mismatches > _SIGNAL_TRIES:
            # Ranks in one call keep the count, or they would wait again in each of its rounds.
            self._mismatches *= is_early and len(dict(calls)) == 1
            return False
        self._mismatches += 1
        if not own.is_interrupted:
            time.sleep(0 if interrupts.is_pending else _SIGNAL_SECONDS / _SIGNAL_TRIES)
            interrupts.deliver()
        return True

    def _play_round(
        self, message: Message, timeout: float | None = None, number: float = 0.0
    ) -> _Round:
        with self.lock:
            if not self.is_away:
                self._follows_barrier = False
                if message.priority == Priority.OBJECTS:
                    self.note_barrier()
            # A replay must find its tasks on every rank, even if the script has dropped an engine.
            engines = [t.launch() for t in map(self._tasks.get, self._questions.copy()) if t]
            outcome = self._launch_chosen(*self._exchange(message, timeout, number))
            self._in_replay = engines if self._replay is not None else None
        return outcome

    def _exchange(
        self, message: Message, timeout: float | None, number: float
    ) -> tuple[Message, Received]:
        """The message as it was sent, with this rank's news, and what came back."""
        if self._replay is not None:
            self._advance_replay()
            message = message._replace(report=self._replay.report or None)
        if self._forgets:
            message, self._forgets = message._replace(forgets=True), False
        if self._fault:
            message = message._replace(fault=self._fault)
        if self._first is None and message.in_pass != Pass.NONE:
            message = message._replace(keeps=self.kept.digest())
        if self.kept.take_loans():
            message, self._has_lent = message._replace(has_lent=True), True
        if self._has_lent and Priority.QUESTION < message.priority < Priority.AWAY:
            message = message._replace(is_servable=False)  # The peers' own writes may be to come.
        if not self.is_away:
            if self._was_served and message.is_servable:
                self.call_for_peers(self.channel.rounds + 1)
            self.waits_with = message
        try:
            with phase("communication"):
                return message, self.channel.exchange(message.call, list(message), number, timeout)
        finally:
            self.waits_with = None

    def _launch_chosen(self, own: Message, received: Received) -> _Round:
        self._in_use.clear()
        messages = [(ranks, Message(*fields)) for ranks, fields in received.values]
        self._after_backward.update(r for r, m in messages if m.priority == Priority.BACKWARD_END)
        self._was_served = any(other.priority == Priority.AWAY for _, other in messages)
        self._has_lent &= self._was_served
        heeded = [(r, m) for r, m in messages if m.is_servable or not self._was_served]
        priority = min(other.priority for _, other in heeded)
        urgent = [other for _, other in heeded if other.priority == priority]
        # One that was away catches up before any gradients are summed, so that no bit changes.
        if self._is_uneven and any(other.is_servable for other in urgent):
            urgent = [other for other in urgent if other.is_servable]
        self._is_uneven = self._was_served or (self._is_uneven and priority < Priority.BACKWARD_END)
        if own.fault and priority in (
            Priority.FORWARD_END,
            Priority.BACKWARD_END,
            Priority.OBJECTS,
        ):
            self._fault = ""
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
            return _Round(priority, [], messages, received.numbers)
        for each in chosen:
            self._launch(each, [(r, m) for r, m in heeded if m.task == each.task])
        if self._was_served and not own.is_servable:
            check_can_meet(messages)
            return _Round(Priority.AWAY, [], messages, received.numbers)
        return _Round(priority, [each.task for each in chosen], messages, received.numbers)

    def _follow_pass(self, first: Message | None, priority: int) -> None:
        """Begin a recording or a replay with a pass's first task, and end one with the pass."""
        if first is None:
            if self._first is not None and self._recorded and priority == self._first.priority + 1:
                self._recordings.record(self._first.start, self._recorded)
            self._first = self._recorded = None
        elif self._first is None and first.in_pass != Pass.NONE:
            self._first, start = first, first.start
            entries = None if self._was_served else self._recordings.trusted(start)
            self._replay, self._recorded = (Replay(start, entries), None) if entries else (None, [])
        elif self._first is not None and priority != self._first.priority:
            self._recorded = None  # A replay must not bring gradients with forward's priority.

    def _launch(self, chosen: Message, askers: list[tuple[Ranks, Message]]) -> None:
        bits, local = 0, self._tasks.get(chosen.task)
        for _, message in askers:
            bits |= message.bits
        if local is None and chosen.members >> self.rank & 1:
            raise UsageError(
                f"Rank {askers[0][0][0]} is in {chosen.call} of a model that rank {self.rank} has "
                "dropped or destroyed. Keep it on all ranks for as long as any uses it."
            )
        if chosen.payload is not None or self._was_served:
            self._recorded = None
        if self._recorded is not None:
            size = len(self.ranks) if chosen.members == _ALL_RANKS else chosen.members.bit_count()
            self._recorded.append(Entry(chosen.task, size, bits, local))
        if local is not None:
            payloads = by_rank([(ranks, message.payload) for ranks, message in askers])
            local.give(bits)
            # Its buffers outlive whatever mode the script is in while it serves.
            with torch.inference_mode(False):
                local.run(self.rank in payloads, payloads)

    def _advance_replay(self, task: str | None = None, bits: int = 0) -> None:
        assert self._replay is not None
        if self.channel.failure is not None:
            raise RankLostError(self.channel.failure)
        with self.lock, torch.inference_mode(False):
            for entry, is_asked in self._replay.advance(task, bits):
                entry.local.run(is_asked, entry.local.everyone)

    def _end_replay(
        self, replay: Replay, messages: list[tuple[Ranks, Message]], priority: int
    ) -> None:
        assert self._first is not None
        self._replay = None
        outcome = replay.outcome((len(ranks), each.report or {}) for ranks, each in messages)
        for entry, bits in zip(replay.entries, outcome, strict=True):
            if bits > 0 and entry.local is not None:
                entry.local.give(bits)
        needs_more = priority == self._first.priority
        self._recordings.judge(replay.start, did_fit=not needs_more and NOT_ASKED not in outcome)


def _raise_faults(outcome: _Round) -> None:
    for ranks, message in outcome.messages:
        if message.fault:
            raise DiskError(f"The weights of {name_ranks(ranks)} are missing. {message.fault}")
