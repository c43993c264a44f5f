"""The only part of zerocore that knows which kind of device it runs on."""

from zerocore.accelerator.choice import get_accelerator, set_accelerator
from zerocore.accelerator.interface import Accelerator, Event, Stream
from zerocore.accelerator.target import BuildTarget

__all__ = ["Accelerator", "BuildTarget", "Event", "Stream", "get_accelerator", "set_accelerator"]
