"""One supervised process."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable
from typing import Any

from zerocore.errors import ConfigError
from zerocore.launcher import guard
from zerocore.launcher.failure import Failure, blame_for, exit_status, last_words, summarize
from zerocore.launcher.relay import Relay

# A traceback further than this from a process's end was one that it caught and logged.
_TRACEBACK_SECONDS = 30.0
# How long to wait for the rest of its output, when a descendant keeps the pipe open.
_DRAIN_SECONDS = 0.3


class Child:
    def __init__(
        self,
        name: str,
        command: list[str],
        relay: Relay,
        before_exec: Callable[[], None] = lambda: None,
        **popen_options: Any,
    ) -> None:
        def prepare() -> None:
            guard.prepare_child()
            before_exec()

        self.name = name
        self.relay = relay
        self.stopped = False
        self._end_time: float | None = None
        try:
            self.process = subprocess.Popen(
                command, stderr=relay.child_end, preexec_fn=prepare, **popen_options
            )
        except OSError as error:
            raise ConfigError(f"Cannot run {command[0]}: {error.strerror}.") from None
        relay.start()

    @property
    def is_running(self) -> bool:
        return self._end_time is None

    def record_exit(self, code: int) -> None:
        self.process.returncode = code
        self._end_time = time.monotonic()

    def is_finished(self) -> bool:
        """Whether it has exited and its output has been read."""
        if self._end_time is None:
            return False
        return self.relay.is_finished() or time.monotonic() > self._end_time + _DRAIN_SECONDS

    def raised_before(self, moment: float) -> bool:
        """Whether it may still be on its way out, after an exception earlier than `moment`."""
        raised = self._traceback_time()
        return not self.is_finished() and raised is not None and raised < moment

    def stop(self, number: int) -> None:
        if self.is_running:
            self.stopped = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def failure(self) -> Failure | None:
        if self._end_time is None or not self.is_finished():
            return None
        code, raised = self.process.returncode, self._traceback_time()
        if (raised is None) if self.stopped else (code == 0):
            return None
        output = last_words(self.relay.tail.decode(errors="replace"), raised is not None)
        return Failure(
            blame=blame_for(output, self.stopped),
            moment=raised or self._end_time,
            status=1 if self.stopped else exit_status(code),
            summary=summarize(self.name, None if self.stopped else code, output),
        )

    def _traceback_time(self) -> float | None:
        raised, end = self.relay.traceback_time, self._end_time or time.monotonic()
        return raised if raised is not None and end - raised < _TRACEBACK_SECONDS else None
