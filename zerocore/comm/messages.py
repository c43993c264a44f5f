"""What the ranks say in a round, and what follows from that alone; see Note [Rounds]."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from zerocore.comm.channel import by_rank
from zerocore.comm.world import Ranks, collectives_launched, name_ranks
from zerocore.errors import RankMismatchError


class Priority(IntEnum):
    """Kinds of message, the most urgent first."""

    QUESTION = -1
    FORWARD_TASK = 0
    FORWARD_END = 1  # So no gradient reaches a rank that has yet to call `zero_grad`.
    BACKWARD_TASK = 2
    BACKWARD_END = 3
    OBJECTS = 4
    AWAY = 5  # The responder's.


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
    is_servable: bool = False  # See Note [Responder].
    is_interrupted: bool = False  # See Note [Signals].
    fault: str = ""  # Why the weights that this rank has sent are NaN.

    @property
    def patience(self) -> float:
        """The seconds before it calls for the peers' threads. In training, peers are only late."""
        return 5.0 if self.in_pass in (Pass.TRAINING_FORWARD, Pass.BACKWARD) else 0.25

    @property
    def start(self) -> Hashable:
        """What the passes that this begins are recorded under."""
        return self.task, self.in_pass, self.keeps


def disjoint_tasks(messages: Iterable[Message]) -> list[Message]:
    """The earliest task, and each later one that has no rank in common with those before it."""
    chosen, busy = [], 0
    for message in sorted(messages, key=lambda each: each.position):
        if message.members and not message.members & busy:
            chosen.append(message)
            busy |= message.members
    return chosen


def check_can_meet(messages: list[tuple[Ranks, Message]]) -> None:
    """Raise if a rank that is away waits for this one in a collective of the script's own."""
    away = (each.payload for _, each in messages if each.priority == Priority.AWAY)
    if any(launched and launched > collectives_launched() for launched in away):
        raise RankMismatchError(describe_mismatch(by_rank(messages), set()))


def describe_mismatch(messages: Mapping[int, Message], after_backward: set[int]) -> str:
    """Each rank's call, and what to look for."""
    ranks_in = defaultdict(list)
    for rank, message in messages.items():
        reason = message.reason or "after backward" * (rank in after_backward)
        ranks_in[f"{message.call} ({reason})" if reason else message.call].append(rank)
    sides = "; ".join(f"{name_ranks(ranks)} in {call}" for call, ranks in ranks_in.items())
    return (
        f"Ranks wait in different calls: {sides}. Every rank must make these calls, in the same "
        "order. Look for a call under `if rank == 0`, or a rank with more batches than another."
    )
