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
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from zerocore.comm.channel import Channel
from zerocore.comm.world import Ranks, name_ranks
from zerocore.errors import RankMismatchError
from zerocore.phases import phase

#: Launches a task on this rank. It gets the payloads of the ranks that asked for it.
Launch = Callable[[Mapping[int, Any]], None]

_ALL_RANKS = -1  # Every bit is set.


class Priority(IntEnum):
    """Kinds of message, the most urgent first."""

    FORWARD_TASK = 0
    FORWARD_END = 1  # So no gradient reaches a rank that has yet to call `zero_grad`.
    BACKWARD_TASK = 2
    BACKWARD_END = 3
    OBJECTS = 4


class Message(NamedTuple):
    """What one rank says in one round."""

    priority: int
    call: str  # What the rank is doing, in the user's words.
    payload: Any = None
    task: Hashable = None
    position: int = 0  # Orders the tasks of one priority.
    members: int = 0  # A bit for each rank of the task.
    reason: str = ""  # For the call, to show if the ranks' calls differ.


class Order:
    """One rank's end of the rounds among a channel's ranks; see Note [Rounds]."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.ranks, self.rank = channel.ranks, channel.rank
        self._tasks: dict[Hashable, tuple[weakref.WeakMethod[Launch], int]] = {}
        self._serials = itertools.count()
        self._after_backward: set[int] = set()  # Ranks, since the last `all_gather_object`.
        self._in_use: list[object] = []

    def next_serial(self) -> int:
        """A number for naming tasks, the same on all ranks if they all ask at the same points."""
        return next(self._serials)

    def register(self, task: Hashable, ranks: Ranks, launch: Launch) -> None:
        """Take part in `task` whenever one of `ranks` asks, while the method's object lives."""
        tasks = self._tasks
        members = _ALL_RANKS if len(ranks) == len(self.ranks) else sum(1 << r for r in ranks)
        tasks[task] = weakref.WeakMethod(launch, lambda _: tasks.pop(task, None)), members

    def request(self, task: Hashable, backward: bool, position: int, payload: Any = None) -> None:
        """Return once `task` has been launched, serving the peers meanwhile."""
        priority = Priority.BACKWARD_TASK if backward else Priority.FORWARD_TASK
        call, members = "backward" if backward else "forward", self._tasks[task][1]
        message = Message(int(priority), call, payload, task, position, members)
        while task not in self._play_round(message).launched:
            pass

    def end_pass(self, backward: bool) -> None:
        """Serve the peers until none needs anything more in this pass."""
        priority = Priority.BACKWARD_END if backward else Priority.FORWARD_END
        message = Message(int(priority), "backward" if backward else "forward")
        while self._play_round(message).priority != priority:
            pass

    def all_gather_object(
        self, call: str, value: Any, timeout: float | None = None, reason: str = ""
    ) -> dict[int, Any]:
        """Serve the peers until all have made the same `call`, and return each rank's value."""
        message = Message(int(Priority.OBJECTS), call, value, reason=reason)
        while (outcome := self._play_round(message, timeout)).priority != Priority.OBJECTS:
            pass
        after_backward, self._after_backward = self._after_backward, set()
        if any(other.call != call for other in outcome.messages.values()):
            raise RankMismatchError(_describe_mismatch(outcome.messages, after_backward))
        return {rank: other.payload for rank, other in outcome.messages.items()}

    def barrier(self, call: str, reason: str = "") -> None:
        """Serve the peers until all have made the same `call`."""
        self.all_gather_object(call, None, reason=reason)

    def keep_until_next_round(self, buffer: object) -> None:
        """Keep `buffer` alive until the peers have finished launching the current task."""
        self._in_use.append(buffer)

    def _play_round(self, message: Message, timeout: float | None = None) -> "_Round":
        with phase("communication"):
            received = self.channel.all_gather_object(message.call, tuple(message), timeout)
        self._in_use.clear()
        messages = {rank: Message(*fields) for rank, fields in received.items()}
        for rank, other in messages.items():
            if other.priority == Priority.BACKWARD_END:
                self._after_backward.add(rank)

        priority = min(other.priority for other in messages.values())
        launched = disjoint_tasks(m for m in messages.values() if m.priority == priority)
        for task in launched:
            if task in self._tasks and (launch := self._tasks[task][0]()) is not None:
                # Its buffers outlive whatever mode the script is in while it serves.
                with torch.inference_mode(False):
                    launch({rank: m.payload for rank, m in messages.items() if m.task == task})
        return _Round(priority, launched, messages)


class _Round(NamedTuple):
    priority: int  # The highest.
    launched: list[Hashable]
    messages: dict[int, Message]


def disjoint_tasks(messages: Iterable[Message]) -> list[Hashable]:
    """The earliest task, and each later one that has no rank in common with those before it."""
    tasks, busy = [], 0
    for message in sorted(messages, key=lambda each: each.position):
        if message.members and not message.members & busy:
            tasks.append(message.task)
            busy |= message.members
    return tasks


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
