"""DeepSpeed's logging helpers, on zerocore's logger."""

import functools
import logging
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from zerocore.errors import ConfigError
from zerocore.log import logger

_LEVELS = ("debug", "info", "warning", "error", "critical")


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given ranks, where -1 stands for all. Before ranks exist, always."""
    if not dist.is_initialized():
        logger.log(level, message)
    elif {-1, dist.get_rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", dist.get_rank(), message)


def log_dist_once(
    message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO
) -> None:
    """The same, only the first time."""
    _log_once(message, tuple(ranks or ()), level)


_log_once = functools.cache(log_dist)


def set_log_level_from_string(
    log_level_str: str, custom_logger: logging.Logger | None = None
) -> None:
    if log_level_str.lower() not in _LEVELS:
        raise ConfigError(f"The log level is {log_level_str!r}. Use one of {', '.join(_LEVELS)}.")
    (custom_logger or logger).setLevel(log_level_str.upper())


class LoggerFactory:
    @staticmethod
    def create_logger(name: str | None = None, level: int = logging.WARNING) -> logging.Logger:
        """A logger of the script's own, which writes to standard output."""
        if name is None:
            raise ConfigError("create_logger needs a name. Pass name=.")
        created = logging.getLogger(name)
        created.setLevel(level)
        created.propagate = False
        if not created.handlers:
            handler = logging.StreamHandler(sys.stdout)
            handler.setFormatter(logging.Formatter("[%(asctime)s] [%(levelname)s] %(message)s"))
            created.addHandler(handler)
        return created


@contextmanager
def summary_shown_under_trainer() -> Iterator[None]:
    """A block for `initialize`. Trainer has set this logger to its own default, WARNING."""
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    is_hidden = logger.level == logging.WARNING and "transformers.trainer" in modules
    if is_hidden:
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        if is_hidden:
            logger.setLevel(logging.WARNING)
