"""A simulated GPU that computes nothing, and takes as long as a real one would.

A stream is the time at which its work will be done. Queueing work moves that on and returns at
once, and whoever waits for it sleeps. Kernels on the host's buffers run for real.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from zerocore.accelerator.cpu import CpuAccelerator
from zerocore.comm.collectives import Collectives
from zerocore.op_builder import OpBuilder, ops_for
from zerocore.zero.edits import checksum
from zerocore.zero.host_copies import host_copies


class Pace(NamedTuple):
    """In seconds."""

    forward: float  # For each parameter element. Backward takes twice as long.
    link: float  # For each byte, in either direction or both at once.
    memory: float  # For each byte that one of the engine's kernels works on.


class PacedStream:
    def __init__(self, device: "PacedDevice") -> None:
        self.done_at, self._device = 0.0, device

    def run(self, seconds: float) -> None:
        self.done_at = max(self.done_at, time.perf_counter()) + seconds

    def wait_event(self, event: Any) -> None:
        self.done_at = max(self.done_at, event.done_at)

    wait_stream = wait_event

    def record_event(self, event: Any = None) -> "PacedEvent":
        event = event or PacedEvent(self._device)
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.record_event().synchronize()


class PacedEvent:
    def __init__(self, device: "PacedDevice") -> None:
        self.done_at, self._device = 0.0, device

    def record(self, stream: Any = None) -> None:
        self.done_at = max((stream or self._device.current_stream()).done_at, time.perf_counter())

    def wait(self, stream: Any = None) -> None:
        (stream or self._device.current_stream()).wait_event(self)

    def query(self) -> bool:
        return time.perf_counter() >= self.done_at

    def synchronize(self) -> None:
        if (left := self.done_at - time.perf_counter()) > 0:
            time.sleep(left)


class PacedDevice(CpuAccelerator):
    """All memory that does not come from `empty_host` counts as the device's."""

    def __init__(self, pace: Pace) -> None:
        super().__init__()
        self.pace = pace
        self._kept_buffer = functools.cache(self.empty_host)
        self._streams: list[PacedStream] = []
        self._default_stream = self.Stream()

    def Stream(self, priority: int = 0) -> Any:
        self._streams.append(PacedStream(self))
        return self._streams[-1]

    def Event(self, enable_timing: bool = False, blocking: bool = False) -> Any:
        return PacedEvent(self)

    def synchronize(self, device_index: int | None = None) -> None:
        for stream in self._streams:
            stream.synchronize()

    def empty_host(
        self, numel: int, dtype: torch.dtype, pinned: bool = False, transient: bool = False
    ) -> torch.Tensor:
        if transient:  # torch keeps such pinned memory for the next.
            return self._kept_buffer(numel, dtype)
        buffer = torch.full((numel,), 1e-3, dtype=dtype)  # No copy will bring it other values.
        vars(buffer.untyped_storage())["is_on_host"] = True
        return buffer

    def run(self, seconds: float) -> None:
        self.current_stream().run(seconds)  # type: ignore[attr-defined]

    def replace_compute(self, block: nn.Module) -> None:
        """Have the block's forward and backward only take their time."""
        parameters, device = list(block.parameters()), self
        seconds = self.pace.forward * sum(each.numel() for each in parameters)

        class Wait(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
                device.run(seconds)
                return x.clone()

            @staticmethod
            def backward(context: Any, *gradient: torch.Tensor) -> Any:
                device.run(2 * seconds)
                return *gradient, *map(torch.empty_like, parameters)

        block.forward = lambda x: Wait.apply(x, *parameters)  # type: ignore[method-assign]

    def kernel(self, real: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
        """`real` on the host. On the device, a pass over its tensors that gives `result`."""

        def launch(*arguments: Any) -> Any:
            tensors = list(_tensors(arguments))
            if not tensors or "is_on_host" in vars(tensors[0].untyped_storage()):
                return real(*arguments)
            self.run(self.pace.memory * sum(each.nbytes for each in tensors))
            return result(*arguments)

        return launch


@contextlib.contextmanager
def paced_device(pace: Pace) -> Iterator[PacedDevice]:
    """A block in which zerocore runs on it. Engines must not outlive the block."""
    device, real_load = PacedDevice(pace), OpBuilder.load

    def nothing(*_: Any) -> float:
        return 0.0

    def norm(_: Any) -> torch.Tensor:
        device.current_stream().synchronize()  # As reading it would.
        return torch.ones((), dtype=torch.float64)

    def scores(segments: Any) -> None:
        for segment in segments:
            segment.sums.uniform_()  # So that each selection is another.

    def load(builder: OpBuilder) -> Any:
        op = real_load(builder)
        if builder.OP != "columns":
            return device.kernel(op, norm if builder.OP == "sum_squares" else nothing)
        gather = device.kernel(lambda flat, packed, at: op.gather(packed, flat, at), nothing)
        return SimpleNamespace(
            gather=lambda packed, flat, at: gather(flat, packed, at),
            scatter=device.kernel(lambda packed, flat, at: op.scatter(packed, flat, at), nothing),
            sum_squares=device.kernel(op.sum_squares, scores),
            repack=op.repack,
            add_scaled=op.add_scaled,
        )

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        device.run(pace.link * source.nbytes)
        if source.dtype is torch.float64:  # The columns' scores.
            target.copy_(source)

    unedited = torch.zeros((), dtype=torch.int64)
    summed = device.kernel(lambda values: checksum(values) * 0, lambda _: unedited)
    replacements = {
        "zerocore.accelerator.choice._current": device,
        "zerocore.comm.communicators.GlooCollectives": Collectives,  # It packs as GPU ranks do.
        "zerocore.op_builder.OpBuilder.load": load,
        "zerocore.zero.host_copies._start_copy": copy,
        "zerocore.zero.offload.checksum": summed,
        "zerocore.optim.zenflow.host_side.checksum": summed,
    }
    with contextlib.ExitStack() as stack:
        for cached in (ops_for, host_copies):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        yield device


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
