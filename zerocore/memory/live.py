"""Memory use of a running engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zerocore.config import Config
from zerocore.zero.model import ShardedModel


def memory_report(model: ShardedModel) -> Any:
    """What this rank holds now."""


@contextmanager
def explain_out_of_memory(model: ShardedModel, config: Config, call: str) -> Iterator[None]:
    """Add a breakdown and advice to an out-of-memory error."""
    yield
