"""The package's logger, which writes to standard error."""

import functools
import logging
import os
import sys


class _CurrentStderr(logging.Handler):
    """Looks up `sys.stderr` for each record, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f" {record.levelname.lower()}"
        try:
            sys.stderr.write(f"[zerocore{level}] {self.format(record)}\n")
        except Exception:
            self.handleError(record)


logger = logging.getLogger("zerocore")
logger.addHandler(_CurrentStderr())
logger.setLevel(logging.INFO)
logger.propagate = False


def is_first_rank() -> bool:
    """Whether this process speaks for the job. Valid before any process group exists."""
    return os.environ.get("RANK", "0") == "0"


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning the first time this process sees it."""
    logger.warning(message)
