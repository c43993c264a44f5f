"""The data loader that `initialize` returns."""

from zerocore.data.loader import DataLoader, RepeatingLoader

__all__ = ["DataLoader", "RepeatingLoader"]
