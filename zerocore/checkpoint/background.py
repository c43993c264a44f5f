"""Saves that go on while training does."""

import threading
from collections.abc import Callable

from zerocore.errors import CheckpointError
from zerocore.log import logger


class SaveHandle:
    """A save in the background. Any rank may ask about it, without the others."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.was_awaited = False
        self._error: Exception | None = None
        # Python waits for a thread that is no daemon before it exits.
        self._thread = threading.Thread(target=self._run, args=(save,), daemon=False)
        self._thread.start()

    def done(self) -> bool:
        """Whether the save has been published, or has failed."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is published, or raise what stopped it."""
        self._thread.join()
        self.was_awaited = True
        if self._error is not None:
            raise CheckpointError(f"A background save failed: {self._error}") from self._error

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
        except Exception as error:
            self._error = error
            logger.error("A background save failed: %s", error)  # The script may never ask.
