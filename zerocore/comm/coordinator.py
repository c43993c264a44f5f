"""Puts the collectives that ranks need into one order, whatever path each rank takes.

Note [Rounds]
-------------
A rank that needs its peers posts one message and receives everyone's. That is a round. All ranks
then act on the same message, the most urgent one, and those it did not satisfy post theirs again:

1. A *task* (gather these weights, reduce this bucket) is run by all ranks that hold a part of it,
   whether they asked for it or not. Of several, the one that comes first in an ordinary pass
   runs, so a rank that skipped a block waits until the others have caught up.
2. A *pause* (the end of forward, of backward) ends once no rank has a task of that pass left.
3. A *meeting* (step, save) needs all ranks. If all wait in different ones, all raise.

Round k holds each rank's k-th message, so the order depends on the program and never on timing.
"""

import itertools
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zerocore.comm.channel import Channel, NoAnswerError
from zerocore.comm.world import get_timeout
from zerocore.errors import RankLostError, RankMismatchError
from zerocore.phases import phase

#: Runs a task on this rank. It gets the payloads of the ranks that asked for it.
Handler = Callable[[Mapping[int, Any]], None]


class Urgency(IntEnum):
    """Kinds of message, most urgent first."""

    FORWARD_TASK = 0
    FORWARD_PAUSE = 1  # So no gradient reaches a rank that has yet to call `zero_grad`.
    BACKWARD_TASK = 2
    BACKWARD_PAUSE = 3
    MEETING = 4


class Message(NamedTuple):
    """What one rank says in one round."""

    urgency: int
    position: int  # Orders the tasks of one urgency.
    call: str  # What the rank is doing, in the user's words.
    task: Hashable
    payload: Any


class Coordinator:
    """One rank's end of the rounds among `ranks`; see Note [Rounds]."""

    def __init__(self, ranks: tuple[int, ...], channel: Channel | None) -> None:
        self.ranks = ranks
        self.rank = dist.get_rank()
        self.channel = channel
        self._handlers: dict[Hashable, weakref.WeakMethod[Handler]] = {}
        self._serials = itertools.count()
        self._last_calls = dict.fromkeys(ranks, "initialize")
        self._last_pauses: dict[int, str] = {}
        self._lent: list[object] = []
        self._failure: str | None = None

    @property
    def is_usable(self) -> bool:
        """Whether all ranks were there when last heard of."""
        return self._failure is None

    def next_serial(self) -> int:
        """A number for naming tasks, the same on all ranks if they all ask at the same points."""
        return next(self._serials)

    def offer(self, task: Hashable, handler: Handler) -> None:
        """Take part in `task` whenever a rank asks for it, while the handler's object lives."""
        handlers = self._handlers
        handlers[task] = weakref.WeakMethod(handler, lambda _: handlers.pop(task, None))

    def request(self, task: Hashable, backward: bool, position: int, payload: Any = None) -> None:
        """Return once `task` has been started, serving the peers meanwhile."""
        urgency = Urgency.BACKWARD_TASK if backward else Urgency.FORWARD_TASK
        call = "backward" if backward else "forward"
        message = Message(int(urgency), position, call, task, payload)
        while self._play_round(message)[0].task != task:
            pass

    def pause(self, backward: bool) -> None:
        """Serve the peers until none needs anything more in this pass."""
        urgency = Urgency.BACKWARD_PAUSE if backward else Urgency.FORWARD_PAUSE
        message = Message(int(urgency), 0, "backward" if backward else "forward", None, None)
        while self._play_round(message)[0].urgency != urgency:
            pass

    def meet(self, call: str, payload: Any = None, timeout: float | None = None) -> dict[int, Any]:
        """Serve the peers until all have made the same `call`, and return each rank's payload."""
        message = Message(int(Urgency.MEETING), 0, call, None, payload)
        while True:
            first, messages = self._play_round(message, timeout)
            if first.urgency == Urgency.MEETING:
                break
        pauses, self._last_pauses = self._last_pauses, {}
        if any(other.call != call for other in messages.values()):
            raise RankMismatchError(_describe_mismatch(messages, pauses))
        return {rank: other.payload for rank, other in messages.items()}

    @contextmanager
    def fence(self, call: str) -> Iterator[None]:
        """A block during which no rank reads another's memory."""
        self.meet(call)
        yield
        self.meet(call)

    def keep_for_a_round(self, buffer: object) -> None:
        """Keep `buffer` alive until the peers have finished the task that is now running."""
        self._lent.append(buffer)

    def _play_round(
        self, message: Message, timeout: float | None = None
    ) -> tuple[Message, dict[int, Message]]:
        with phase("communication"):
            messages = self._exchange(message, timeout)
        self._lent.clear()
        for rank, other in messages.items():
            self._last_calls[rank] = other.call
            if other.urgency == Urgency.BACKWARD_PAUSE:
                self._last_pauses[rank] = other.call

        first = min(messages.values(), key=lambda other: (other.urgency, other.position))
        reference = self._handlers.get(first.task)
        if reference is not None and (handler := reference()) is not None:
            # Its buffers outlive whatever mode the script is in while it serves.
            with torch.inference_mode(False):
                handler({rank: m.payload for rank, m in messages.items() if m.task == first.task})
        return first, messages

    def _exchange(self, message: Message, timeout: float | None) -> dict[int, Message]:
        if self.channel is None:
            return {self.rank: message}
        if self._failure is not None:
            raise RankLostError(self._failure)
        try:
            received = self.channel.exchange(pickle.dumps(tuple(message)), timeout)
        except NoAnswerError as error:
            self._failure = self._describe_loss(message.call, error)
            raise RankLostError(self._failure) from error.__cause__
        except KeyboardInterrupt:
            self._failure = f"Rank {self.rank} was interrupted in {message.call}. Restart the job."
            raise
        return {
            rank: Message(*pickle.loads(data))
            for rank, data in zip(self.ranks, received, strict=True)
        }

    def _describe_loss(self, call: str, error: NoAnswerError) -> str:
        absent = " and ".join(
            f"rank {rank} (last known call: {self._last_calls[rank]})" for rank in error.ranks
        )
        here = f"Rank {self.rank} is in {call}, but"
        if error.timed_out:
            return (
                f"{here} {absent or 'a peer'} did not join within "
                f"{get_timeout().total_seconds():g} s. A late rank is slow, stuck, or inside a "
                "collective of the script's own that this rank never reached. If it is only slow, "
                "raise zerocore.init_distributed(timeout=...)."
            )
        if not absent:
            return f"{here} its peers have exited or given up waiting for it. See their output."
        return (
            f"{here} {absent} has exited. If it did not fail, it made fewer calls than this "
            "rank: give all ranks the same number of batches, and save on all of them."
        )


def _describe_mismatch(messages: Mapping[int, Message], pauses: Mapping[int, str]) -> str:
    ranks_in = defaultdict(list)
    for rank, message in messages.items():
        after = f" (after {pauses[rank]})" if rank in pauses else ""
        ranks_in[message.call + after].append(rank)
    sides = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in ranks_in.items())
    return (
        f"Ranks wait in different calls: {sides}. Every rank must make these calls, in the same "
        "order. Look for a call under `if rank == 0`, or a rank with more batches than another."
    )


def name_ranks(ranks: list[int]) -> str:
    """'rank 1', or 'ranks 0, 2'."""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"
