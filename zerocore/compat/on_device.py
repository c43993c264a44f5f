"""`OnDevice`: building a model where it is wanted, or on the meta device without memory."""

from contextlib import ContextDecorator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Not `arange` and the like, so that tables such as rotary frequencies keep their values.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full)


class OnDevice(TorchFunctionMode, ContextDecorator):
    """A block in which new weights are on `device`, unless told otherwise, and have `dtype`."""

    def __init__(self, dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> None:
        super().__init__()
        self.dtype, self.device, self.enabled = dtype, device, enabled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not (self.enabled and func in _FACTORIES):
            return func(*args, **kwargs)
        if kwargs.get("device") is None:
            kwargs["device"] = self.device
        tensor = func(*args, **kwargs)
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach().to(self.dtype).requires_grad_(tensor.requires_grad)
