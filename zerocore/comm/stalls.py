"""Saying where every rank is, when one has waited for long.

Note [Stalls]
-------------
A thread on each rank watches that rank's own stack and rounds. The first to see a long wait opens a
*survey* in torch.distributed's store, each rank's thread adds a line, and the first logs them. So
it needs neither a launcher nor the ranks' scripts, and a rank that is stopped shows by its silence.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Hashable
from types import FrameType

from zerocore import stack
from zerocore.comm.encoding import decode, encode
from zerocore.comm.order import Order
from zerocore.comm.polling import Pollers
from zerocore.comm.world import name_ranks
from zerocore.log import logger

#: The wait that draws the first message. Each later one takes three times as long.
STALL_SECONDS = 20.0
_BACKOFF = 3
_SURVEY = "survey"
_MOST_LINES = 12
_SILENT = "no answer. It is stopped or gone, or in a call that holds Python's global lock."


class Standstill:
    """Times how long a thread has stayed in one place."""

    def __init__(self) -> None:
        self._place: Hashable = None
        self._frame: FrameType | None = None
        self._since = 0.0

    def lasted(self, place: Hashable, frame: FrameType | None = None) -> float:
        """The seconds for which each call has had these arguments. 0 if `place` is false."""
        place, now = place and (place, id(frame)), time.monotonic()
        if not place or place != self._place:
            self._place, self._frame, self._since = place, None, now
        else:  # Or a later call could get its id. But a frame holds tensors, so not at once.
            self._frame = frame
        return now - self._since


class StallWatch:
    """One rank's part in Note [Stalls]."""

    def __init__(self, world: Order, orders: list[Order], pollers: Pollers) -> None:
        self._world, self._orders = world, orders
        self._store, self._period = pollers.store, pollers.period
        self._standstill = Standstill()
        self._waited = self._reported = 0.0  # The latter is what it was at the last message.
        self._survey = ""
        self._store_answered = time.monotonic()
        pollers.start("zerocore-stall-watch", self._watch)
        pollers.start("zerocore-surveys", self._take_part)

    def _watch(self) -> float:
        """It keeps away from the store, which blocks if the process that holds it is stopped."""
        wait, frame = self._wait(), self._world.script_frame()
        rounds = sum(order.channel.rounds for order in self._orders)
        is_in_order = any(order.waits_with or order.place_in_replay for order in self._orders)
        self._waited = self._standstill.lasted(
            wait and (wait, rounds), None if is_in_order else frame
        )
        if not self._waited:
            self._reported = 0.0
        silence = time.monotonic() - self._store_answered
        if self._is_due() and silence > STALL_SECONDS / 2 + self._survey_seconds:
            self._reported = self._waited
            if self._world.rank == 1:
                logger.warning(
                    "Rank 1 has waited for %.0f s: %s. torch.distributed's store gives no answer, "
                    "so the process that holds it is stopped. That is rank 0, or its launcher.",
                    self._waited,
                    self._status(),
                )
        return self._period

    def _take_part(self) -> float:
        proposal = secrets.token_hex(8) if self._is_due() else self._survey
        survey = self._store.compare_set(_SURVEY, self._survey, proposal).decode()
        self._store_answered = time.monotonic()
        if survey != self._survey:
            self._survey, self._reported = survey, self._waited
            self._store.append(survey, encode([self._world.rank, self._status()]) + b"\n")
            if survey == proposal:
                self._report(survey)
        return self._period

    @property
    def _survey_seconds(self) -> float:
        return 3 * self._period

    def _is_due(self) -> bool:
        return self._waited >= max(STALL_SECONDS, _BACKOFF * self._reported)

    def _report(self, survey: str) -> None:
        ranks, waited = self._world.ranks, self._waited
        deadline = time.monotonic() + self._survey_seconds
        answers: dict[int, str] = {}
        while len(answers) < len(ranks) and time.monotonic() < deadline:
            time.sleep(self._period / 4)
            answers = dict(map(decode, self._store.get(survey).splitlines()))
        self._store.delete_key(survey)
        ranks_with = defaultdict(list)
        for rank in ranks:
            ranks_with[answers.get(rank, _SILENT)].append(rank)
        # The odd ones out come first, and are never cut.
        sides = sorted(ranks_with.items(), key=lambda side: ("waiting" in side[0], len(side[1])))
        lines = [f"  {name_ranks(ranks)}: {status}" for status, ranks in sides]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and ranks in {len(lines) - _MOST_LINES} more places"]
        logger.warning("\n".join([f"Some ranks have waited for {waited:.0f} s.", *lines]))

    def _status(self) -> str:
        return f"{self._wait() or 'busy'}, at {stack.script_line(self._world.script_frame())}"

    def _wait(self) -> str | None:
        """What this rank waits in, or may: a GPU rank's host can block anywhere in a replay."""
        frame = self._world.script_frame()
        is_in_transport = stack.is_in_transport(frame)
        for order in self._orders:
            if (message := order.waits_with) is not None:
                return f"waiting in {message.call}"
        for order in self._orders:
            if (place := order.place_in_replay) is not None:
                return f"{'waiting ' * is_in_transport}in {place}"
        if (call := stack.distributed_call(frame)) is not None:
            return f"waiting in torch.distributed.{call.f_code.co_name}"
        return "waiting in one of the engine's collectives" if is_in_transport else None
