"""A sharded parameter's value in a `state_dict()`, which one rank can copy or save by itself.

It holds no elements until then. `torch.save` gathers each as it writes it. safetensors wants all
addresses at once, so a value that is asked for its memory becomes a plain tensor on the host.
"""

import weakref
from typing import Any

import torch
from torch import nn

from zerocore.errors import UsageError
from zerocore.torch_internals import (
    as_plain_tensors,
    pickled_tensor,
    set_data,
    tree_leaves,
    tree_map_only,
)
from zerocore.zero.interception import member_name
from zerocore.zero.params import lookup
from zerocore.zero.stage3.scheduler import scheduler
from zerocore.zero.stage3.sharded_param import full_shape, is_sharded

_METADATA = {
    "__dir__", "__hash__", "__len__", "device", "dim", "dtype", "element_size", "grad", "grad_fn",
    "is_complex", "is_cpu", "is_cuda", "is_floating_point", "is_leaf", "is_meta", "is_nested",
    "is_quantized", "is_sparse", "itemsize", "layout", "nbytes", "ndim", "ndimension", "nelement",
    "numel", "requires_grad", "shape", "size",
}  # fmt: skip
_COPIES = {"bfloat16", "clone", "cpu", "cuda", "double", "float", "half", "to"}
_MEMORY = {"contiguous", "data_ptr", "is_contiguous", "storage", "untyped_storage"}


class _Source:
    """What the values of one `state_dict` share, so that tied weights stay tied."""

    def __init__(self) -> None:
        self.on_host = weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]()
        self.storages = weakref.WeakValueDictionary[int, _GatheredOnWrite]()


def _read(parameter: nn.Parameter) -> torch.Tensor:
    """A copy on the host."""
    if not is_sharded(parameter) or (fragment := lookup(parameter)) is None:
        return parameter.detach().to("cpu", copy=True)
    bucket = fragment.bucket
    with bucket.passes.reading():
        output = scheduler.read_ahead.gather(bucket, [fragment.index])
        value = bucket.plan.view(output, fragment.index).to("cpu", copy=True)
    optimizer = bucket.model.optimizer if bucket.model and fragment.info.is_trained else None
    return value if optimizer is None else optimizer.with_pending(fragment, value)


class _GatheredOnWrite(torch.UntypedStorage):
    """`torch.save` holds all storages until the end, but fetches each only to write it."""

    parameter: nn.Parameter

    def cpu(self) -> torch.UntypedStorage:
        return _read(self.parameter).untyped_storage()

    def _write_file(self, *args: Any) -> None:  # As `pickle` has it done.
        self.cpu()._write_file(*args)


class StateValue(torch.Tensor):
    """It has the parameter's full shape, and follows its updates."""

    parameter: nn.Parameter
    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = member_name(func), kwargs or {}
        value = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        is_first = bool(args) and args[0] is value
        if name in ("data", "detach") and func.__name__ != "__set__":
            return value
        if name in _METADATA:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name in _MEMORY:
            value._fill()
            return func(*args, **kwargs)
        if name in ("equal", "allclose") or name in (_COPIES if is_first else {"copy_"}):
            device = "cpu" if name == "cpu" else value.device
            args, kwargs = tree_map_only(
                cls, lambda each: _read(each.parameter).to(device), (args, kwargs)
            )
            return func(*args, **kwargs)
        raise UsageError(
            f"{value!r} cannot be used in `{name}`. Compute with its `clone()`, or edit the "
            "parameter inside `with zerocore.zero.GatheredParameters(parameters)` on all ranks."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name = getattr(self.parameter, "ds_name", "A parameter")
        return f"<{name} of shape {list(self.shape)}, sharded across ranks>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (storage := self.source.storages.get(id(self.parameter))) is None:
            storage = _GatheredOnWrite(self.nbytes, device="meta")
            storage.parameter, self.source.storages[id(self.parameter)] = self.parameter, storage
        return pickled_tensor(storage, self.dtype, self.shape)

    def _fill(self) -> None:
        with as_plain_tensors():
            key = id(self.parameter), self.parameter._version
        on_host, filled = self.source.on_host, self.source.on_host.get(key)
        filled = _read(self.parameter) if filled is None else filled
        vars(self).clear()
        self.__class__ = torch.Tensor  # type: ignore[assignment]
        set_data(self, filled)
        on_host[key] = self


_sources = weakref.WeakValueDictionary[int, _Source]()


def show_values(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A hook of `state_dict`, for a module that has sharded parameters."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        empty = state.get(prefix + name)
        if is_sharded(parameter) and is_sharded(empty) and empty is not parameter:
            with as_plain_tensors():
                # Code that gets past the interception must not see a plausible value.
                filler = torch.nan if parameter.is_floating_point() else 0
                stand_in = parameter.new_full((), filler).expand(full_shape(parameter))
            state[prefix + name] = value = stand_in.as_subclass(StateValue)
            value.parameter, value.source = parameter, _sources.setdefault(id(state), _Source())
