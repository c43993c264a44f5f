"""Activation checkpointing from the config."""

from torch import nn

from zerocore.config import Config


class Recomputation:
    """Checkpoints the model's blocks, if the config asks for it, until `remove`."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.summary: str | None = None  # A line for the start-up summary.

    def remove(self) -> None:
        """Leave the model as it was."""
