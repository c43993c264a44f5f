"""Pass a child's standard error on as it comes, and remember its end for the failure summary."""

import contextlib
import fcntl
import os
import select
import termios
import threading
import time
import tty

from zerocore.launcher.failure import TRACEBACK_HEADER

_TAIL_BYTES = 1 << 16
_HEADER = TRACEBACK_HEADER.encode()


class Relay:
    """Copies to `destination` whatever is written to `child_end`.

    If the destination is a terminal then so is `child_end`, and progress bars and colours behave
    as they would without the launcher.
    """

    def __init__(self, destination: int) -> None:
        self.tail = b""
        self.traceback_time: float | None = None
        self._destination = destination
        self._is_terminal = os.isatty(destination)
        self._source, self.child_end = os.openpty() if self._is_terminal else os.pipe()
        if self._is_terminal:
            tty.setraw(self.child_end)
            self._copy_window_size()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        """Call once the child holds `child_end`."""
        os.close(self.child_end)
        self._thread.start()

    def is_finished(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        # A terminal reports its end as an error, where a pipe returns nothing.
        with contextlib.suppress(OSError):
            while chunk := os.read(self._source, _TAIL_BYTES):
                self._receive(chunk)

    def _receive(self, chunk: bytes) -> None:
        if _HEADER in self.tail[1 - len(_HEADER) :] + chunk:
            self.traceback_time = time.monotonic()
        self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
        # Keep reading when nobody listens any more, or the child would block.
        with contextlib.suppress(OSError):
            if self._is_terminal:
                self._copy_window_size()
            while chunk:
                try:
                    chunk = chunk[os.write(self._destination, chunk) :]
                except BlockingIOError:  # ssh makes the descriptors it shares non-blocking.
                    select.select([], [self._destination], [])

    def _copy_window_size(self) -> None:
        size = fcntl.ioctl(self._destination, termios.TIOCGWINSZ, bytes(8))
        fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)
