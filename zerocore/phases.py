"""Labels and clocks for the parts of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Phase = Literal["forward", "backward", "communication", "optimizer"]


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """A block that belongs to this phase. Communication nests in the others, and in itself."""
    yield
