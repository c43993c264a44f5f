"""The script's own tensors over a parameter's memory, for when that memory has to be given up."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from zerocore.errors import UsageError
from zerocore.torch_internals import (
    as_plain_tensors,
    has_storage,
    has_views,
    set_data,
    storage_id,
    swap_memory,
    tree_leaves,
)
from zerocore.zero.interception import member_name, set_mixin
from zerocore.zero.params import Fragment, ParamInfo

# Memory that the script still uses, with the parameter that had it before it was sharded.
_left_behind = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[torch.Tensor]]()


def is_shared_with_script(info: ParamInfo, device: torch.device) -> bool:
    """Whether another tensor or process uses the memory that is this parameter's alone.

    A parameter that is cast or moved parts from its memory, as it does in `Module.to`.
    """
    parameter = info.parameter
    with as_plain_tensors():
        if (parameter.shape, parameter.dtype, parameter.device) != (info.shape, info.dtype, device):
            return False
        if not (info.numel and has_storage(parameter) and parameter.is_contiguous()):
            return False
        if parameter.untyped_storage().nbytes() != parameter.nbytes:
            return False
        return has_views(parameter) or (parameter.is_cpu and parameter.is_shared())


def move_to_private_copies(storages: Sequence[torch.UntypedStorage]) -> None:
    """Point all tensors over these storages at copies, so that the memory may be overwritten."""
    copies = [storage.clone() for storage in storages]
    if swap_memory is not None:
        for storage, copy in zip(storages, copies, strict=True):
            swap_memory(storage, copy)
        return
    with as_plain_tensors():
        for tensor, index in _tensors_over(storages):
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            set_data(tensor, tensor.new_empty(0).set_(copies[index], *view))


def leave_behind(info: ParamInfo, device: torch.device) -> None:
    """Note any memory that the script shares with a parameter which is about to be sharded."""
    if is_shared_with_script(info, device):
        _left_behind[info.parameter.untyped_storage()] = weakref.ref(info.parameter)


def refuse_outdated(updated: Iterable[Fragment]) -> None:
    """Have the tensors raise that are over the memory which these parameters left behind."""
    if not _left_behind:
        return
    names, by_id = {}, {id(each.info.parameter): each.info.name for each in updated}
    for storage, parameter in list(_left_behind.items()):
        if name := by_id.get(id(parameter())):
            names[storage] = name
            del _left_behind[storage]
    for tensor, index in _tensors_over(storages := list(names)):
        vars(tensor)["_outdated_name"] = names[storages[index]]
        set_mixin(tensor, _Outdated)


class _Outdated(torch.Tensor):
    """A tensor that would follow a parameter in PyTorch, and cannot at stage 3."""

    _outdated_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if member_name(func) in ("device", "dtype", "shape"):
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        outdated = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Outdated))
        name = next((tensor._outdated_name for tensor in outdated), "a parameter")
        raise UsageError(
            f"This tensor shared its memory with {name}, as a `state_dict()` value does, and "
            "stage 3 has since sharded and updated that. For the old values, clone it before the "
            "first step. For the new ones, read the parameter in zerocore.zero.GatheredParameters."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self._outdated_name} from before it was sharded>"


def _tensors_over(storages: Sequence[torch.UntypedStorage]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each with the index of its storage. A storage has no list of them, so this is slow."""
    indices = {storage_id(_over(storage)): index for index, storage in enumerate(storages)}
    for each in gc.get_objects() if indices else ():
        if issubclass(type(each), torch.Tensor):
            with as_plain_tensors():
                index = indices.get(storage_id(each)) if has_storage(each) else None
            if index is not None:
                yield each, index


def _over(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
