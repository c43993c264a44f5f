"""Keeping a job that has finished from aborting as its interpreter shuts down."""

import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 5.0


def let_gloo_finish() -> None:
    """Wait until gloo's worker threads are idle.

    A worker drops a collective's tensors after waking the caller, and needs the GIL for that. If
    it is so late that Python is shutting down, the process aborts.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)  # A worker that was waiting for the GIL now runs.
        if not any(_is_busy_worker(thread.id) for thread in psutil.Process().threads()):
            return


def _is_busy_worker(thread_id: int) -> bool:
    with suppress(psutil.Error):  # It has ended.
        thread = psutil.Process(thread_id)
        return thread.name().startswith("pt_gloo") and thread.status() != psutil.STATUS_SLEEPING
    return False
