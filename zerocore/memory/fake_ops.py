"""Running ops on fake tensors: quickly, and past two limits that common models meet."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from zerocore.torch_internals import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

_HOST = torch.device("cpu")


class _Result(NamedTuple):
    dtype: torch.dtype
    is_view: bool  # Of the first argument.
    geometry: tuple[Any, ...]  # Offset, shape and strides.


class FakeOps:
    """Remembers each op's result by its arguments' shapes, since blocks repeat.

    torch has such a cache too, but its key takes as long as all the rest of a trace.
    """

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._results: dict[Hashable, _Result] = {}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            key = (func, _describe(args), _describe(list(kwargs.items())))
            known = self._results.get(key)
        except TypeError:
            return _run(func, args, kwargs)
        if known is not None:
            return self._rebuild(known, args)
        result = _run(func, args, kwargs)
        if _is_ordinary(result) and not func._schema.is_mutable:
            source = args[0].untyped_storage() if args and torch.is_tensor(args[0]) else None
            geometry = (result.storage_offset(), result.shape, result.stride())
            self._results[key] = _Result(result.dtype, result.untyped_storage() is source, geometry)
        return result

    def _rebuild(self, known: _Result, args: tuple[Any, ...]) -> FakeTensor:
        with in_kernel_invocation_manager(self._mode):
            meta = torch.empty_strided(*known.geometry[1:], dtype=known.dtype, device="meta")
            if known.is_view:
                meta.set_(args[0].untyped_storage(), *known.geometry)
        return FakeTensor(self._mode, meta, _HOST)


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch.ops.aten.rand.default and not args[0]:
        return torch.tensor(1.0)  # LayerDrop compares it with a rate; every layer is to run.
    if func is torch.ops.aten._grouped_mm.default:  # Experts use it; the fake one takes only bf16.
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


def _describe(value: Any) -> tuple[Any, ...]:
    """What an op's result can depend on. Raises TypeError if that is not only shapes."""
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    if not isinstance(value, torch.Tensor):
        return type(value), value
    if not _is_ordinary(value):
        raise TypeError
    return value.dtype, value.storage_offset(), value.shape, value.stride()


def _is_ordinary(value: Any) -> bool:
    return (
        isinstance(value, FakeTensor)
        and value.constant is None
        and value.fake_device == _HOST
        and value.layout == torch.strided
        and not value.dtype.is_complex
    )
