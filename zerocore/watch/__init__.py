"""Watching a run."""

from typing import Any


class Watch:
    """Reports an engine's progress."""

    def __init__(self, engine: Any) -> None:
        pass

    def note_loss(self, loss: Any) -> None:
        """Called by `backward` with the detached share of the window's loss."""

    def after_update(self) -> None:
        """Called by all ranks after each applied or skipped update."""

    def close(self) -> None:
        """Called by `destroy`."""
