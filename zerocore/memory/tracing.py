"""Running forward and backward on fake tensors, and noting what is alive when.

Note [Marks]
------------
A *mark* is a moment at which an engine may unshard, reshard or reduce something. The trace gives
the most that the model itself holds at each mark and from there to the next. It is the same at
every stage, and has the same marks at every batch size, so one trace serves many configs.
"""

import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from zerocore.config import Config
from zerocore.errors import UsageError
from zerocore.memory.fake_ops import FakeOps
from zerocore.memory.gpu_kernels import gpu_kernels
from zerocore.memory.models import Input, copy_as_fake
from zerocore.recompute.blocks import Recomputation
from zerocore.recompute.replay import host_storages
from zerocore.step.loss_scale import autocast_dtype
from zerocore.torch_internals import (
    FAKE_TENSOR_LOGGER,
    FakeTensorMode,
    TorchDispatchMode,
    tree_leaves,
)
from zerocore.zero.plan import weight_dtype

Loss = Callable[[Any], torch.Tensor]


class Event(Enum):
    ENTER = auto()  # A module is called.
    LEAVE = auto()
    USE = auto()  # An op reads a parameter.
    BACKWARD = auto()
    GRADIENT = auto()  # A parameter's gradient is complete.


class Mark(NamedTuple):
    event: Event
    name: str = ""  # Of the module or the parameter.


class Kind(IntEnum):
    """The columns of `Trace.sizes`."""

    ACTIVATIONS = 0
    GRADIENTS = 1  # Of parameters, until they are complete.
    ON_HOST = 2


@dataclass(frozen=True)
class Trace:
    """One forward and backward; see Note [Marks]."""

    marks: Sequence[Mark]
    sizes: (
        np.ndarray
    )  # Bytes by mark, then at it (0) or at the peak before the next (1), then Kind.
    output_bytes: int  # What forward returned besides the loss.
    has_loss: bool  # If false, the mean of an output stood in for it.

    @property
    def after_forward(self) -> int:
        """The bytes that the device holds for backward."""
        return int(self.sizes[self.marks.index(Mark(Event.BACKWARD)), 0, Kind.ACTIVATIONS])


def trace(
    model: nn.Module,
    inputs: Sequence[Input],
    batch_size: int,
    config: Config,
    on_gpu: bool,
    loss: Loss | None,
) -> Trace:
    """Trace a copy of `model`, in the config's precision and with its activation checkpointing."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    model = copy_as_fake(model, fake_mode, weight_dtype(config))
    Recomputation(model, config)
    recorder = _Recorder(model, FakeOps(fake_mode))
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    float_dtype = next(floats, torch.float32)
    dtype = autocast_dtype(config)
    if dtype and on_gpu and not config.torch_autocast.dtype:
        dtype = torch.float16

    kernels = gpu_kernels() if on_gpu else nullcontext()
    with _quiet_failures(), _without_packing(), kernels, fake_mode, recorder:
        batch = [
            (each.name, torch.ones(batch_size, *each.shape, dtype=each.dtype or float_dtype))
            for each in inputs
        ]
        args = [tensor for name, tensor in batch if name is None]
        with torch.enable_grad():
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                output = model(*args, **{name: tensor for name, tensor in batch if name})
            value, has_loss = (loss(output), True) if loss else _find_loss(output)
        with_output = recorder.live_bytes
        del output
        output_bytes = with_output - recorder.live_bytes
        recorder.mark(Event.BACKWARD)
        value.backward()
    return Trace(*recorder.timeline(), output_bytes, has_loss)


@dataclass
class _Allocation:
    size: int
    kind: Kind = Kind.ACTIVATIONS


class _Recorder(TorchDispatchMode):
    """Logs marks, and the birth and death of each storage that an op makes."""

    def __init__(self, model: nn.Module, ops: FakeOps) -> None:
        super().__init__()
        self._ops = ops
        self.live_bytes = 0
        self._log: list[Mark | tuple[_Allocation, int]] = []
        self._live: dict[int, _Allocation] = {}
        self._parameters = {_address(p): name for name, p in model.named_parameters()}
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self.mark, Event.ENTER, name), prepend=True)
            module.register_forward_hook(partial(self.mark, Event.LEAVE, name), always_call=True)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    def mark(self, event: Event, name: str = "", *_: Any) -> None:
        mark = Mark(event, name)
        if not self._log or self._log[-1] != mark:
            self._log.append(mark)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device if hasattr(args[0], "fake_device") else func(*args)
        addresses = [_address(tensor) for tensor in _tensors(args)]
        if not func.is_view:
            for address in addresses:
                if address in self._parameters:
                    self.mark(Event.USE, self._parameters[address])
        if func is torch.ops.aten.copy_.default and args[0].untyped_storage() in host_storages:
            self._live[addresses[0]].kind = Kind.ON_HOST
        result = self._ops.run(func, args, kwargs or {})
        for tensor in _tensors([result]):
            address = _address(tensor)
            if address and address not in addresses and address not in self._live:
                self._allocate(tensor.untyped_storage(), address)
        return result

    def timeline(self) -> tuple[list[Mark], np.ndarray]:
        """The marks, and the sizes of `Trace`."""
        marks, sizes, now = [], [], [0] * len(Kind)
        for item in self._log:
            if isinstance(item, Mark):
                marks.append(item)
                sizes.append([now.copy(), now.copy()])
                # From here on the gradient is the engine's, and must not count twice.
                if item.event is Event.GRADIENT:
                    sizes[-1][1] = [0] * len(Kind)
                continue
            allocation, sign = item
            now[allocation.kind] += sign * allocation.size
            if sizes and sum(now[: Kind.ON_HOST]) > sum(sizes[-1][1][: Kind.ON_HOST]):
                sizes[-1][1] = now.copy()
        return marks, np.array(sizes, dtype=np.float64)

    def _allocate(self, storage: torch.UntypedStorage, address: int) -> None:
        self._live[address] = allocation = _Allocation(storage.nbytes())
        self._log.append((allocation, 1))
        self.live_bytes += allocation.size
        weakref.finalize(storage, self._free, address)

    def _free(self, address: int) -> None:
        if allocation := self._live.pop(address, None):
            self._log.append((allocation, -1))
            self.live_bytes -= allocation.size

    def _take_gradient(self, name: str, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        address = _address(parameter.grad)
        if address in self._live:
            self._live[address].kind = Kind.GRADIENTS
        self.mark(Event.GRADIENT, name)
        self._free(address)
        parameter.grad = None


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _find_loss(output: Any) -> tuple[torch.Tensor, bool]:
    """The output's loss; or else a stand-in, and False."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"].mean(), True
    results = [each for each in tree_leaves(output) if torch.is_tensor(each) and each.requires_grad]
    if not results:
        raise UsageError("forward returns no tensor that needs a gradient")
    scalars = [each for each in results if each.dim() == 0]
    return (scalars[0], True) if scalars else (results[0].mean(), False)


def _without_packing() -> AbstractContextManager[Any]:
    """transformers takes fake positions for packed documents, and masks all tokens by all."""
    masking, name = sys.modules.get("transformers.masking_utils"), "find_packed_sequence_indices"
    return patch.object(masking, name, lambda _: None) if hasattr(masking, name) else nullcontext()


@contextmanager
def _quiet_failures() -> Iterator[None]:
    """torch logs a traceback for an op that fails, and the plan already gives the reason."""
    log = logging.getLogger(FAKE_TENSOR_LOGGER)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
