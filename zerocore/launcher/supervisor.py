"""Watch a set of processes, and end them all when one fails or the job is told to stop.

A job that is told to stop waits for the saves under way twice: before the ranks get the signal,
which would kill one that does not handle it, and at the end of the grace period. A job that has
failed does not, since a save needs all ranks.
"""

import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import psutil

from zerocore.checkpoint.under_way import saves_of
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
# A scheduler signals every process of a job, so one signal arrives directly and through the front.
_ECHO_SECONDS = 0.25
_SAVE_POLL_SECONDS = 0.1


class _Request(NamedTuple):
    reason: Failure
    number: int
    waits_for_saves: bool


class Supervisor:
    """Create it before the children, so that no signal falls between the two."""

    _signal_times: ClassVar[list[float]] = []  # Of the process, through all attempts.

    def __init__(
        self,
        grace_period: float,
        save_timeout: float,
        name: str = "The job",
        is_remote: bool = False,
    ) -> None:
        """`is_remote` says that the children lead to launchers, which wait for their own saves."""
        self._name, self._is_remote = name, is_remote
        self._grace_period, self._save_time_left = grace_period, save_timeout
        self._children: Sequence[Child] = ()
        self._requests: list[_Request] = []
        self.waits_for_saves = False  # Decided once it stops the children.
        for number in guard.stop_signals():
            signal.signal(number, self._on_signal)

    @classmethod
    def release_signals(cls) -> bool:
        """Let a signal end the process, which has no children now. Returns whether one has come."""
        for number in guard.stop_signals():
            signal.signal(number, signal.SIG_DFL)
        return bool(cls._signal_times)

    def request_stop(
        self, reason: Failure, number: int = signal.SIGTERM, waits_for_saves: bool = False
    ) -> None:
        """Have `run` send the children a signal and end. Any thread may call this."""
        self._requests.append(_Request(reason, number, waits_for_saves))

    def run(self, children: Sequence[Child]) -> Failure | None:
        """Return once all have ended, with the first failure if there was one."""
        self._children = children
        self._wait(lambda: bool(self._requests or self._failures()))
        patience = min(_CULPRIT_SECONDS, self._grace_period)
        self._wait(lambda: bool(self._requests) or self._culprit_is_known(), patience)
        # What children raise from here on may be their answer to being stopped.
        failed_by_themselves = bool(self._failures())
        is_orderly = bool(self._requests) and self._requests[0].waits_for_saves
        self.waits_for_saves = is_orderly and not failed_by_themselves
        self._stop_children()

        reasons = [request.reason for request in self._requests[:1]]
        if self._signal_times and not failed_by_themselves:
            return dataclasses.replace(reasons[0], is_final=True)
        first = first_failure(reasons + self._failures())
        if first and self._signal_times:
            first = dataclasses.replace(first, is_final=True)
        left = [c.name for c in children if c.process.returncode == 0 and not c.stopped]
        if first and first.blame is Blame.LOST_PEER and left:
            note = f"\nIt may have needed {left[0]}, which had exited with code 0."
            return dataclasses.replace(first, summary=first.summary + note)
        return first

    def _stop_children(self) -> None:
        number = self._requests[0].number if self._requests else signal.SIGTERM
        self._let_saves_finish()
        for child in self._children:
            child.stop(number)
        self._wait(self._is_hurried, self._grace_period)
        if self._let_saves_finish():
            self._wait(self._is_hurried, self._grace_period)
        elif self._is_remote and self.waits_for_saves:
            self._wait(self._is_hurried, self._save_time_left + self._grace_period)
        stubborn = [child for child in self._children if child.is_running]
        for child in stubborn:
            child.stop(signal.SIGKILL)
        self._wait(lambda: False, _KILL_SECONDS)
        guard.end_descendants()
        for child in self._children:
            child.relay.wait(1 if self._requests else _FLUSH_SECONDS)
        for child in stubborn:  # Only now, since a write can block.
            logger.warning("Killed %s, which did not exit when asked.", child.name)

    def _let_saves_finish(self) -> bool:
        """Returns whether there were any, and all have ended."""
        if not self.waits_for_saves or self._is_remote or not (saves := _saves_under_way()):
            return False
        logger.warning("Waiting for a save that is under way. Another signal ends it.")
        deadline = time.monotonic() + self._save_time_left
        # Not for those that begin later, or a job that always saves would never stop. But a save
        # in the background is two in a row: the copy, and then the writing.
        for _ in range(2):
            while saves and self.waits_for_saves and not self._is_hurried():
                if time.monotonic() > deadline:
                    break
                time.sleep(_SAVE_POLL_SECONDS)
                saves = {(pid, name) for pid, name in saves if name in saves_of(pid)}
            has_ended = not saves
            time.sleep(_SAVE_POLL_SECONDS)
            saves = _saves_under_way()
        self._save_time_left = deadline - time.monotonic()
        self._reap()
        return has_ended

    def _is_hurried(self) -> bool:
        """Whether a second signal has come."""
        times = self._signal_times
        return bool(times) and times[-1] - times[0] > _ECHO_SECONDS

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signal_times.append(time.monotonic())
        summary = f"{self._name} was stopped by {signal_name(number)}."
        self.request_stop(Failure(Blame.OWN, summary, exit_status(-number)), number, True)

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


def _saves_under_way() -> set[tuple[int, str]]:
    pids = (process.pid for process in psutil.Process().children(recursive=True))
    return {(pid, name) for pid in pids for name in saves_of(pid)}


def conclude(failure: Failure | None) -> int:
    """Print the first failure, if any, and return the launcher's exit status."""
    if failure is None:
        return 0
    logger.error("%s", failure.summary)
    return failure.status
