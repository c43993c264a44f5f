"""A tensor that stands for a gradient whose elements are spread over the ranks.

Norms and in-place element-wise edits work on each rank's fragment. Any other op runs on a gathered
copy of the one gradient, which is assigned back if the op writes to it. A view is another stand-in.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from zerocore.errors import UsageError
from zerocore.torch_internals import (
    has_storage,
    never_a_graph,
    storage_id,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    wrapper_tensor,
    written_arguments,
)
from zerocore.zero.params import ParamInfo

aten = torch.ops.aten

_ALIASES = {aten.alias, aten.detach}
_NORMS = {aten.linalg_vector_norm, aten.norm, aten._foreach_norm}
_UNTAGGED_ELEMENTWISE = {"clamp_max_", "clamp_min_", "copy_", "fill_", "masked_fill_", "zero_"}


class Source(Protocol):
    """Where a gradient's elements are."""

    def gather(self) -> torch.Tensor:
        """A copy of all of them."""

    def norm(self, order: float) -> torch.Tensor:
        """Their norm, of a positive order."""

    def edit(self, name: str, function: Callable[..., object], operands: list[Any]) -> None:
        """Call `function(elements, *operands)` on each rank's part of both."""


@dataclass(eq=False)
class Gradient:
    """What the stand-ins for one gradient share."""

    info: ParamInfo
    source: Source | None  # None once the elements are gone.
    version: int = 0  # Grows when they change.
    why_gone: str = (
        "It lasts until the update, zero_grad() or an assignment. Keep `parameter.grad.clone()`."
    )

    def checked_source(self) -> Source:
        if self.source is None:
            raise UsageError(f"This gradient of {self.info.name} is gone. {self.why_gone}")
        return self.source


class ShardedGradient(torch.Tensor):
    """What `parameter.grad` gives where ranks shard the gradient."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]

    gradient: Gradient
    _is_whole: bool
    _gathered: tuple[int, torch.Tensor] | None  # A version, and the whole gradient then.

    @classmethod
    def of(
        cls, gradient: Gradient, like: torch.Tensor, gathered: torch.Tensor | None = None
    ) -> "ShardedGradient":
        """One with the layout of `like`, which is a view of `gathered` if that is given."""
        layout = like.shape, like.stride(), int(like.storage_offset())
        self = wrapper_tensor(cls, *layout, like.dtype, gradient.info.parameter.device)
        self.gradient = gradient
        self._gathered = None if gathered is None else (gradient.version, gathered)
        self._is_whole = like.shape == gradient.info.shape and like.is_contiguous()
        self._is_whole &= gathered is None or like.dtype == gathered.dtype
        return self

    @classmethod
    @never_a_graph()
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.copy_(value)

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """On the CPU too the result outlives the update, as scripts expect."""
        return self.view(self.shape) if self.is_cpu else super().cpu(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # An edit would be lost.
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.gradient.source is None:
            return f"<a past gradient of {self.gradient.info.name}>"
        return repr(self.clone())

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def _whole(self) -> torch.Tensor:
        if self._gathered is not None and self._gathered[0] == self.gradient.version:
            return self._gathered[1]
        return self.gradient.checked_source().gather()

    def _view_of(self, whole: torch.Tensor) -> torch.Tensor:
        layout = self.storage_offset(), self.shape, self.stride()
        return whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage(), *layout)


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op, name = func.overloadpacket, func.overloadpacket.__name__
    if name.startswith("_foreach_") and len(args[0]) > 1:  # Or all would be gathered at once.
        rows = ([[a[i]] if isinstance(a, list) else a for a in args] for i in range(len(args[0])))
        results = [func(*row, **kwargs) for row in rows]
        return None if results[0] is None else [result for (result,) in results]

    first = args[0][0] if name.startswith("_foreach_") else args[0]
    if isinstance(first, ShardedGradient):
        if op in _ALIASES:
            alias = ShardedGradient.of(first.gradient, first)
            vars(alias).update(vars(first))
            return alias
        if first._is_whole and first.gradient.source is not None:
            if op in _NORMS and (norm := _norm(first, *args[1:], **kwargs)) is not None:
                return [norm] if op is aten._foreach_norm else norm
            if _is_elementwise_edit(name.removeprefix("_foreach_")):
                _edit(first, func, args, kwargs)
                return first if args[0] is first else None
    return _on_gathered(func, args, kwargs)


def _norm(
    stand_in: ShardedGradient, order: Any = 2, *rest: Any, **kwargs: Any
) -> torch.Tensor | None:
    """None unless it is a plain norm of all elements."""
    dtype = kwargs.pop("dtype", None) or stand_in.dtype
    if rest or kwargs or order is None or order <= 0:
        return None
    return stand_in.gradient.checked_source().norm(float(order)).to(dtype.to_real(), copy=True)


@functools.cache
def _is_elementwise_edit(name: str) -> bool:
    if not name.endswith("_") or (op := getattr(aten, name, None)) is None:
        return False
    tags = (getattr(op, overload).tags for overload in op.overloads())
    return name in _UNTAGGED_ELEMENTWISE or any(torch.Tag.pointwise in each for each in tags)


def _edit(stand_in: ShardedGradient, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    leaves, structure = tree_flatten((args, kwargs))
    is_own = [leaf is stand_in for leaf in leaves]

    def function(elements: torch.Tensor, *operands: Any) -> None:
        filled = [elements if own else each for own, each in zip(is_own, operands, strict=True)]
        args, kwargs = structure.unflatten(filled)
        func(*args, **kwargs)

    operands = [None if leaf is stand_in else leaf for leaf in leaves]
    stand_in.gradient.checked_source().edit(func.overloadpacket.__name__, function, operands)


def _on_gathered(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wholes: dict[Gradient, torch.Tensor] = {}

    def gathered(stand_in: ShardedGradient) -> torch.Tensor:
        if stand_in.gradient not in wholes:
            wholes[stand_in.gradient] = stand_in._whole()
        return stand_in._view_of(wholes[stand_in.gradient])

    plain_args, plain_kwargs = tree_map_only(ShardedGradient, gathered, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    written = written_arguments(func, args, kwargs)
    if (
        func.namespace == "c10d"
    ):  # Its schemas do not say what is written, and the copy cannot wait.
        written = tree_leaves(args[0])
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for stand_in in (each for each in written if isinstance(each, ShardedGradient)):
        gradient = stand_in.gradient
        if gradient.source is not None:
            gradient.source.edit("copy_", torch.Tensor.copy_, [wholes[gradient]])
        if stand_in._gathered is not None:
            stand_in._gathered = gradient.version, wholes[gradient]
    if len(written) == 1 and isinstance(result, torch.Tensor):
        return written[0]

    def wrapped(tensor: torch.Tensor) -> torch.Tensor:
        if has_storage(tensor) and not tensor.is_conj() and not tensor.is_neg():
            for gradient, whole in wholes.items():
                if storage_id(whole) == storage_id(tensor):
                    return ShardedGradient.of(gradient, tensor, whole)
        return tensor

    return tree_map_only(torch.Tensor, wrapped, result)
