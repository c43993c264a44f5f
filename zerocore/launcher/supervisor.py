"""Watch a set of processes, and end them all when one fails or the job is told to stop."""

import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Callable, Sequence

from zerocore.launcher import guard
from zerocore.launcher.child import Child
from zerocore.launcher.failure import Blame, Failure, exit_status, first_failure, signal_name
from zerocore.log import logger

_POLL_SECONDS = 0.02
# How long the rank that caused a failure gets to exit by itself, after its peers have.
_CULPRIT_SECONDS = 5.0
_KILL_SECONDS = 30.0
# How long a slow reader of the launcher's output gets to take the rest of it.
_FLUSH_SECONDS = 30.0


class Supervisor:
    """Create it before the children, so that no signal falls between the two."""

    def __init__(self, grace_period: float, name: str = "The job") -> None:
        self._name = name
        self._grace_period = grace_period
        self._children: Sequence[Child] = ()
        self._requests: list[tuple[int, Failure]] = []
        self._signal_count = 0
        for number in guard.stop_signals():
            signal.signal(number, self._on_signal)

    def request_stop(self, reason: Failure, number: int = signal.SIGTERM) -> None:
        """Have `run` send the children a signal and end. Any thread may call this."""
        self._requests.append((number, reason))

    def run(self, children: Sequence[Child]) -> Failure | None:
        """Return once all have ended, with the first failure if there was one."""
        self._children = children
        self._wait(lambda: bool(self._requests or self._failures()))
        patience = min(_CULPRIT_SECONDS, self._grace_period)
        self._wait(lambda: bool(self._requests) or self._culprit_is_known(), patience)
        # What children raise from here on may be their answer to being stopped.
        failed_by_themselves = bool(self._failures())
        self._stop_children()

        reasons = [reason for _, reason in self._requests[:1]]
        if self._signal_count and not failed_by_themselves:
            return reasons[0]
        first = first_failure(reasons + self._failures())
        left = [c.name for c in children if c.process.returncode == 0 and not c.stopped]
        if first and first.blame is Blame.LOST_PEER and left:
            note = f"\nIt may have needed {left[0]}, which had exited with code 0."
            return dataclasses.replace(first, summary=first.summary + note)
        return first

    def _stop_children(self) -> None:
        number = self._requests[0][0] if self._requests else signal.SIGTERM
        for child in self._children:
            child.stop(number)
        self._wait(lambda: self._signal_count > 1, self._grace_period)
        stubborn = [child for child in self._children if child.is_running]
        for child in stubborn:
            child.stop(signal.SIGKILL)
        self._wait(lambda: False, _KILL_SECONDS)
        guard.end_descendants()
        for child in self._children:
            child.relay.wait(1 if self._requests else _FLUSH_SECONDS)
        for child in stubborn:  # Only now, since a write can block.
            logger.warning("Killed %s, which did not exit when asked.", child.name)

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signal_count += 1
        summary = f"{self._name} was stopped by {signal_name(number)}."
        self.request_stop(Failure(Blame.OWN, summary, exit_status(-number)), number)

    def _failures(self) -> list[Failure]:
        return [failure for child in self._children if (failure := child.failure())]

    def _culprit_is_known(self) -> bool:
        first = first_failure(self._failures())
        if first is None or first.blame is not Blame.OWN:
            return False
        return not any(child.raised_before(first.moment) for child in self._children)

    def _wait(self, is_over: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Wait until `is_over`, until all children have finished, or for `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            self._reap()
            finished = all(child.is_finished() for child in self._children)
            if finished or is_over() or time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)

    def _reap(self) -> None:
        """Collect every process that has exited, since adopted orphans would stay as zombies."""
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                for child in self._children:
                    if child.is_running and child.process.pid == exited[0]:
                        child.record_exit(os.waitstatus_to_exitcode(exited[1]))


def conclude(failure: Failure | None) -> int:
    """Print the first failure, if any, and return the launcher's exit status."""
    if failure is None:
        return 0
    logger.error("%s", failure.summary)
    return failure.status
