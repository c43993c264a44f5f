"""Running the script's signal handlers where a save can work.

Note [Signals]
--------------
Python runs a handler between any two instructions: in the middle of an update, or on one rank
before a collective of the script's that its peers have entered. So while a job trains, the handlers
of the signals that stop jobs are put off. That includes the one that raises KeyboardInterrupt.

1. They run at the end of the first update that finds the signal on all ranks. A save there is an
   ordinary one.
2. If none comes in time, each rank runs them as soon as it is outside the engine, or finds a peer
   waiting for it to. The ranks may then be at different micro-batches, so a save leaves out the
   open window.
3. Ctrl-C, pressed again, takes effect at once.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from zerocore.log import warn_once
from zerocore.stack import is_in_engine

#: How long after a call of the training loop a handler still waits for the update.
PATIENCE_SECONDS = 5.0

_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_RETRY_SECONDS = 0.02
_ECHO_SECONDS = 0.5  # A scheduler and a launcher may both pass on the same signal.

_Handler = Callable[[int, FrameType | None], Any]


class _Pending(NamedTuple):
    handler: _Handler
    arrived: float
    due: float


@dataclass(frozen=True)
class _Wrapper:
    handler: _Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        interrupts.receive(self.handler, number, frame)


class Interrupts:
    """The signals that this process has put off; see Note [Signals]."""

    def __init__(self) -> None:
        #: Each says whether a pass is under way that has none of the engine's frames on the stack.
        self.passes: list[Callable[[], bool]] = []
        self.is_on_all_ranks = False  # Whether the last update found one pending everywhere.
        self._pid = 0
        self._last_call = self._arrived = 0.0  # The latter, of the signal that was run last.
        self._pending: dict[int, _Pending] = {}
        self._reminded: set[int] = set()
        self._running: list[_Handler] = []
        self._raised: type[BaseException] | None = None  # By a handler, since the last call.

    @property
    def is_pending(self) -> bool:
        """Whether a handler waits to be run."""
        return bool(self._pending)

    @property
    def is_interrupted(self) -> bool:
        """Whether the script is in a handler, or deals with an exception that one has raised."""
        error = sys.exc_info()[1]
        return bool(self._running) or isinstance(error, (KeyboardInterrupt, self._raised or ()))

    def note_training(self) -> None:
        """The training loop makes a call. Wrap any handlers that the script has set since."""
        self.deliver_if_due()
        if threading.current_thread() is threading.main_thread():
            self._pid, self._last_call, self._raised = os.getpid(), time.monotonic(), None
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler) and not isinstance(handler, _Wrapper):
                    signal.signal(number, _Wrapper(handler))

    def note_end(self) -> None:
        """An engine has been destroyed. Give the script its handlers back."""
        if threading.current_thread() is threading.main_thread():
            self._last_call = 0.0
            for number in _SIGNALS:
                if isinstance(wrapper := signal.getsignal(number), _Wrapper):
                    signal.signal(number, wrapper.handler)

    def receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        """Called in place of `handler`."""
        now = time.monotonic()
        if os.getpid() != self._pid or (self._running and handler not in self._running):
            handler(number, frame)  # In a forked child, or called by the handler that replaced it.
            return
        is_reminder = number in self._reminded
        self._reminded.discard(number)
        if number == signal.SIGINT and not is_reminder and self._is_pressed_again(now):
            self._pending.pop(number, None)
            handler(number, frame)
        elif self._running:
            pass  # A second save would begin on only those ranks that have yet to exit.
        elif number in self._pending or not is_reminder:
            if number not in self._pending:
                due = max(now, self._last_call + PATIENCE_SECONDS)
                self._pending[number] = _Pending(handler, now, due)
                threading.Thread(target=self._remind, args=(number,), daemon=True).start()
            if not is_in_engine(frame):
                self.deliver_if_due(frame)

    def deliver_if_due(self, frame: FrameType | None = None) -> None:
        """Run the handlers that have waited long enough, unless a pass is under way."""
        is_due = any(each.due <= time.monotonic() for each in self._pending.copy().values())
        if is_due and not any(is_running() for is_running in self.passes):
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        """Run the handlers."""
        while self._pending and threading.current_thread() is threading.main_thread():
            number, (handler, self._arrived, _) = self._pending.popitem()
            self._running.append(handler)
            try:
                handler(number, frame or sys._getframe(1))
            except BaseException as error:
                self._raised = type(error)
                raise
            finally:
                self._running.pop()

    def _is_pressed_again(self, now: float) -> bool:
        first = self._pending.get(signal.SIGINT)
        arrived = first.arrived if first else self._arrived if self._running else now
        return now - arrived > _ECHO_SECONDS

    def _remind(self, number: int) -> None:
        """A thread's work. Only a signal can wake a script that sleeps or waits for data."""
        main = threading.main_thread().ident or 0
        while (pending := self._pending.get(number)) is not None:
            time.sleep(max(pending.due - time.monotonic(), _RETRY_SECONDS))
            if number not in self._pending or not isinstance(signal.getsignal(number), _Wrapper):
                return
            if number == signal.SIGINT:
                warn_once("Stopping when the engine's call ends. Press Ctrl-C again to stop now.")
            if number not in self._reminded:
                self._reminded.add(number)
                signal.pthread_kill(main, number)


interrupts = Interrupts()
