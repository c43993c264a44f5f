"""ZenFlow: a few columns step on the device every time, and the rest on the host now and then."""

from zerocore.optim.zenflow.buffers import declare_buffers
from zerocore.optim.zenflow.optimizer import ZenFlow
from zerocore.optim.zenflow.schedule import steps_between_selections
from zerocore.optim.zenflow.worker import Worker, start_worker

__all__ = ["Worker", "ZenFlow", "declare_buffers", "start_worker", "steps_between_selections"]
