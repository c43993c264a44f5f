"""What a stage 3 parameter does while its elements are spread over the ranks.

A sharded parameter is the user's own object with no elements, and a class that intercepts every
torch function. During forward or backward a use unshards it. Anywhere else a use raises, where an
empty tensor would give 0 in silence.
"""

import functools
from enum import Enum
from typing import Any, Protocol

import torch
from torch import nn

from zerocore.errors import UsageError
from zerocore.torch_internals import (
    as_plain_tensors,
    between_graphs,
    end_graph,
    get_data,
    never_a_graph,
    set_data,
    tree_leaves,
)
from zerocore.zero.interception import member_name, set_mixin
from zerocore.zero.params import lookup
from zerocore.zero.stage3.loading import ANSWERS

# These never depend on the elements.
_METADATA = {
    "_backward_hooks", "_base", "_has_compatible_shallow_copy_type", "_is_view",
    "_post_accumulate_grad_hooks", "_version", "__dir__", "__hash__", "device", "dtype",
    "element_size", "get_device", "grad", "grad_dtype", "grad_fn", "is_complex", "is_cpu",
    "is_cuda", "is_floating_point", "is_leaf", "is_meta", "is_nested", "is_quantized", "is_sparse",
    "itemsize", "layout", "register_hook", "register_post_accumulate_grad_hook", "requires_grad",
    "requires_grad_", "retains_grad", "share_memory_",
}  # fmt: skip
# These describe the full parameter during a pass, and the empty one outside.
_SHAPE = {"__len__", "dim", "ndim", "ndimension", "nelement", "numel", "shape", "size"}
# Outside a pass these act on the empty tensor, which shows in their result.
_STORAGE = {
    "data_ptr", "empty_like", "full_like", "is_contiguous", "nbytes", "new", "new_empty",
    "new_full", "new_ones", "new_tensor", "new_zeros", "ones_like", "storage", "storage_offset",
    "stride", "untyped_storage", "zeros_like",
}  # fmt: skip
# Outside a pass these give another tensor that cannot be computed with.
_COPIES = {
    "bfloat16", "clone", "contiguous", "cpu", "cuda", "data", "detach", "double", "float", "half",
    "to",
}  # fmt: skip


class ZeroParamStatus(Enum):
    """The values of a stage 3 parameter's `ds_status`."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Unsharder(Protocol):
    """Something that can unshard parameters at the moment that they are used."""

    def is_active(self) -> bool:
        """Whether it would do so now."""

    def unshard(self, parameters: list[nn.Parameter]) -> None:
        """Give the parameters their elements, and their usual behaviour."""


#: The engines' scheduler, then the open `zero.Init` blocks. The last active one serves.
unsharders: list[Unsharder] = []


class _Sharded(torch.Tensor):
    """A tensor that stands for elements which are not on this rank."""

    ds_name: str
    ds_shape: torch.Size
    ds_status = property(lambda _: ZeroParamStatus.NOT_AVAILABLE)

    @classmethod
    @never_a_graph()
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            end_graph(
                "A stage 3 weight is unsharded between graphs. Compile only blocks that hold all "
                "the weights that they use, or leave fullgraph out."
            )
        return _intercept(func, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.ds_name} of shape {list(self.ds_shape)}, sharded across ranks>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        _unshard([self], "be copied")
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _unshard([self], "be saved")
        return self.__reduce_ex__(protocol)


class _Unsharded(torch.Tensor):
    """An unsharded parameter. It notices edits through `.data`, which its version misses."""

    @property
    def data(self) -> torch.Tensor:
        return _watched_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _set_watched_data(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        set_mixin(copy := super().__deepcopy__(memo), None)  # type: ignore[no-untyped-call]
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        rebuild, (data, *rest) = super().__reduce_ex__(protocol)
        return rebuild, (data.clone(), *rest)  # Or all of the bucket would be saved with it.


def is_sharded(tensor: object) -> bool:
    """Whether the tensor's elements are missing on this rank."""
    return isinstance(tensor, _Sharded)


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """The shape of a parameter, sharded or not."""
    return parameter.ds_shape if isinstance(parameter, _Sharded) else parameter.shape


def to_sharded(parameter: nn.Parameter, placeholder: torch.Tensor) -> None:
    """Swap the parameter's elements for an empty `placeholder`."""
    _become(parameter, _Sharded, placeholder)


def to_unsharded(parameter: nn.Parameter, value: torch.Tensor, watch: bool = False) -> None:
    """Give the parameter elements. With `watch`, its bucket's `Edits` hears of its `.data`."""
    _become(parameter, _Unsharded if watch else None, value)


def set_stand_in(parameter: nn.Parameter) -> None:
    """Give a sharded parameter its full shape, in one element. A use still unshards it."""
    with as_plain_tensors():
        set_data(parameter, _nan(parameter.dtype, parameter.device).expand(full_shape(parameter)))


def drop_stand_in(parameter: nn.Parameter) -> None:
    """Undo `set_stand_in`, unless the parameter has been unsharded since."""
    if is_sharded(parameter):
        with as_plain_tensors():
            set_data(parameter, parameter.new_empty(0))


@between_graphs
def _watched_data(parameter: torch.Tensor) -> torch.Tensor:
    with as_plain_tensors():
        alias = get_data(parameter)
    if fragment := lookup(parameter):
        fragment.bucket.edits.snapshot(fragment.index, alias)
    return alias


@between_graphs
def _set_watched_data(parameter: torch.Tensor, value: torch.Tensor) -> None:
    set_data(parameter, value)
    if fragment := lookup(parameter):
        fragment.bucket.edits.note_replacement(fragment.index)


def _become(parameter: nn.Parameter, mixin: type | None, value: torch.Tensor) -> None:
    set_mixin(parameter, None)
    set_data(parameter, value)
    if mixin is not None:
        set_mixin(parameter, mixin)


@functools.cache
def _nan(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Code that gets past the interception must not compute with a plausible value."""
    return torch.full((), torch.nan, dtype=dtype, device=device)


def _intercept(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    action, name = getattr(func, "__name__", ""), member_name(func)
    if name not in _METADATA:
        sharded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Sharded)]
        in_pass = _active_unsharder(sharded) is not None
        if name in _SHAPE and in_pass:
            return func(torch.empty(sharded[0].ds_shape, device="meta"), *args[1:], **kwargs)
        if not in_pass and name in ANSWERS:
            answer = ANSWERS[name](*args, **kwargs)
            if answer is not NotImplemented:
                return answer
        if in_pass or not _is_harmless(name, action, args):
            _unshard(sharded, f"be used in `{name}`")
            if name == "data":  # Through the property, which `func` would pass by.
                return args[0].data if action == "__get__" else setattr(args[0], name, args[1])
            return func(*args, **kwargs)
    with as_plain_tensors():
        result = func(*args, **kwargs)
    if name in _COPIES and isinstance(result, torch.Tensor) and not is_sharded(result):
        if not is_sharded(args[0]):  # As in `input.to(parameter)`.
            return result
        result = result.as_subclass(_Sharded)
        result.ds_name, result.ds_shape = args[0].ds_name, args[0].ds_shape
    return result


def _is_harmless(name: str, action: str, args: tuple[Any, ...]) -> bool:
    if action == "__set__":  # `Module.to` sets `.data` to a converted copy.
        return is_sharded(args[0]) and is_sharded(args[1])
    if name == "type_as":
        return not is_sharded(args[0])
    if name == "copy_":
        return args[0] is args[1]
    if name == "is_contiguous":  # safetensors asks this of a `state_dict` value that it will save.
        return isinstance(args[0], nn.Parameter)
    return name in _SHAPE or name in _STORAGE or name in _COPIES


def _active_unsharder(sharded: list[Any]) -> Unsharder | None:
    if sharded and all(isinstance(tensor, nn.Parameter) for tensor in sharded):
        return next(
            (unsharder for unsharder in reversed(unsharders) if unsharder.is_active()), None
        )
    return None


def _unshard(sharded: list[Any], purpose: str) -> None:
    unsharder = _active_unsharder(sharded)
    if unsharder is None:
        raise UsageError(
            f"{sharded[0].ds_name if sharded else 'A parameter'} is sharded across ranks and "
            f"cannot {purpose} outside its model's forward. Wrap the code in `with "
            "zerocore.zero.GatheredParameters(parameters)` on all ranks, or use "
            "zerocore.utils.safe_get_full_fp32_param. To save the model, use "
            "engine.save_checkpoint or engine.save_16bit_model."
        )
    unsharder.unshard(sharded)
