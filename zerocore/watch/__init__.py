"""Watching a run: the progress line, the time breakdown and the monitors."""

from zerocore.watch.watch import Watch

__all__ = ["Watch"]
