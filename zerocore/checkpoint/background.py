"""Saves that go on while training does."""

import ctypes
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable

from zerocore.errors import CheckpointError
from zerocore.log import logger


class SaveHandle:
    """A save in the background. Any rank may ask about it, without the others."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.was_awaited = False
        self._error: Exception | None = None
        self._has_ended = threading.Event()
        # Python waits for a thread that is no daemon before it exits.
        threading.Thread(target=self._run, args=(save,), daemon=False).start()

    @classmethod
    def finished(cls) -> "SaveHandle":
        """That of a save which had to be made in the foreground."""
        handle = cls(lambda: None)
        handle.wait()
        return handle

    def done(self) -> bool:
        """Whether the save has been published, or has failed."""
        return self._has_ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is published, or raise what stopped it."""
        self._has_ended.wait()
        self.was_awaited = True
        if self._error is not None:
            raise CheckpointError(f"A background save failed: {self._error}") from self._error

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
        except Exception as error:
            self._error = error
            logger.error("A background save failed: %s", error)  # The script may never ask.
        finally:
            self._has_ended.set()
        if self._error is not None:
            self._fail_unless_awaited()

    def _fail_unless_awaited(self) -> None:
        """A script that ends without having learnt of the failure must not look successful."""
        script = threading.main_thread()
        while script.is_alive() and not self.was_awaited:
            script.join(0.1)
        if not self.was_awaited:
            _end_in_failure()


def _end_in_failure() -> None:
    """Make the status of a process whose script has ended 1, which no exit hook of Python's can."""
    if multiprocessing.parent_process() is not None:  # It may end without the C library's hooks.
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)
    # This calls `_exit(1)` after Python's own end, so the script's hooks run and its files close.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
