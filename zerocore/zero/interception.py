"""Intercepting torch functions on the script's own parameter objects, by swapping their class."""

import functools
from typing import Any

import torch


def set_mixin(parameter: torch.Tensor, mixin: type | None) -> None:
    """Put `mixin` before the parameter's own class, in place of any earlier one."""
    own_class = vars(type(parameter)).get("_own_class", type(parameter))
    parameter.__class__ = own_class if mixin is None else _mix(mixin, own_class)


def member_name(func: Any) -> str:
    """The function or the property that `__torch_function__` was called for."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


@functools.cache
def _mix(mixin: type, own_class: type) -> type:
    return type(own_class.__name__, (mixin, own_class), {"_own_class": own_class})
