"""Answering a peer's question while this rank's script is busy elsewhere.

Note [Responder]
----------------
A question needs a round, and a rank that sits in a collective of the script's own plays none. So a
rank that has waited for a while puts the round's number into torch.distributed's store, and a
thread on each rank that stays away plays that one round. Questions are the most urgent messages, so
the thread never launches anything else.
"""

import atexit
import threading
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from zerocore.accelerator import get_accelerator

if TYPE_CHECKING:
    from zerocore.comm.order import Order

_KEY = "question"
# The thread's least pause in seconds, and the most requests a second that the store then gets.
_IDLE, _ALERT = (0.25, 1_000), (0.005, 10_000)
_ALERT_SECONDS = 10.0  # After it was last needed, since one look asks many questions.
_EXIT_PATIENCE_SECONDS = 1.0


class Responder:
    """The thread of Note [Responder], for one order."""

    def __init__(self, order: "Order") -> None:
        self._order, self._ranks = weakref.ref(order), len(order.ranks)
        self._device = get_accelerator().current_device()
        self._alert_until = 0.0
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="zerocore-responder", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    def _run(self) -> None:
        get_accelerator().set_device(self._device)
        seen = None
        with suppress(RuntimeError):  # The store or a rank has gone, which the script will be told.
            while not self._is_ending.wait(self._pause()):
                if (order := self._order()) is None:
                    return
                if (rounds := order.channel.rounds) == seen:
                    self._attend(order, rounds)
                seen, order = rounds, None

    def _pause(self) -> float:
        least, most_requests = _ALERT if time.monotonic() < self._alert_until else _IDLE
        return max(least, self._ranks / most_requests)

    def _attend(self, order: "Order", rounds: int) -> None:
        if order.is_asking:
            order.channel.store.set(_KEY, str(rounds))
        elif order.may_be_asked and order.channel.store.add(_KEY, 0) == rounds + 1:
            order.answer_while_away(rounds)
        else:
            return
        self._alert_until = time.monotonic() + _ALERT_SECONDS

    def _end(self) -> None:
        """A thread that is inside the store when the interpreter ends aborts the process."""
        self._is_ending.set()
        self._thread.join(_EXIT_PATIENCE_SECONDS)
