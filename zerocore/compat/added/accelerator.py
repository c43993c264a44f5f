"""The accelerator's names that follow from its others."""

import importlib.util
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from zerocore.accelerator import Accelerator


def _constructor(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """As `torch.FloatTensor`: from values, or with sizes an empty tensor."""

    def make(accelerator: Accelerator, *values: Any, device: Any = None) -> torch.Tensor:
        options: dict[str, Any] = {"dtype": dtype, "device": device or accelerator.device()}
        if len(values) != 1 or isinstance(values[0], int):
            return torch.empty(values or 0, **options)
        if isinstance(values[0], torch.Size):
            return torch.empty(values[0], **options)
        return torch.asarray(values[0], copy=True, **options)

    return make


class AcceleratorNames(Accelerator):
    BFloat16Tensor = _constructor(torch.bfloat16)
    ByteTensor = _constructor(torch.uint8)
    DoubleTensor = _constructor(torch.float64)
    FloatTensor = _constructor(torch.float32)
    HalfTensor = _constructor(torch.float16)
    IntTensor = _constructor(torch.int32)
    LongTensor = _constructor(torch.int64)

    _name = property(operator.attrgetter("name"))
    memory_cached = property(operator.attrgetter("memory_reserved"))
    max_memory_cached = property(operator.attrgetter("max_memory_reserved"))
    reset_max_memory_allocated = property(operator.attrgetter("reset_peak_memory_stats"))
    reset_max_memory_cached = reset_max_memory_allocated

    def random(self) -> ModuleType:
        return torch.random

    def lazy_call(self, callback: Callable[[], Any]) -> Any:
        """The device starts on first use, so there is nothing to wait for."""
        return callback()

    def is_synchronized_device(self) -> bool:
        return self.build_target().is_host

    def is_triton_supported(self) -> bool:
        return self.build_target().is_gpu and importlib.util.find_spec("triton") is not None

    def get_compile_backend(self) -> str:
        return "inductor"
