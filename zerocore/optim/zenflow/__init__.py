"""ZenFlow: a few columns step on the device every time, and the rest on the host once a window."""

from zerocore.optim.zenflow.optimizer import ZenFlow

__all__ = ["ZenFlow"]
