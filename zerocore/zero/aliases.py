"""The script's own tensors over a parameter's memory, for when that memory has to be given up."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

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

# Memory that the script still uses, with the parameters that could not stay there and their bytes.
_left_behind = weakref.WeakKeyDictionary[
    torch.UntypedStorage, list[tuple[weakref.ref[nn.Parameter], range]]
]()


def is_shared_with_script(info: ParamInfo, device: torch.device) -> bool:
    """Whether the script also uses the parameter's memory, and the parameter could stay in it."""
    parameter = info.parameter
    with as_plain_tensors():
        return (
            (parameter.dtype, parameter.device) == (info.dtype, device)
            and _shares_memory(info)
            and parameter.is_contiguous()
            and parameter.untyped_storage().nbytes() == parameter.nbytes
        )


def _shares_memory(info: ParamInfo) -> bool:
    """Whether another tensor or process uses the parameter's storage."""
    parameter = info.parameter
    with as_plain_tensors():
        if parameter.shape != info.shape or not (info.numel and has_storage(parameter)):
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


def leave_behind(info: ParamInfo, device: torch.device, is_sharded: bool) -> None:
    """Note any memory that the script shares with a parameter which is about to leave it."""
    if _shares_memory(info) and (is_sharded or not is_shared_with_script(info, device)):
        entry = weakref.ref(info.parameter), _bytes_of(info.parameter)
        _left_behind.setdefault(info.parameter.untyped_storage(), []).append(entry)


def refuse_outdated(updated: Iterable[Fragment]) -> None:
    """Have the tensors raise that are over the memory which these parameters left behind."""
    if not _left_behind:
        return
    names, outdated = {id(each.info.parameter): each.info.name for each in updated}, {}
    for storage, entries in list(_left_behind.items()):
        if due := [(names[id(p())], span) for p, span in entries if id(p()) in names]:
            outdated[storage] = due
            entries[:] = [(p, span) for p, span in entries if id(p()) not in names]
            if not entries:
                del _left_behind[storage]
    for tensor, index in _tensors_over(storages := list(outdated)):
        own = _bytes_of(tensor)
        found = (
            n for n, s in outdated[storages[index]] if s.start < own.stop and own.start < s.stop
        )
        # A second model keeps the values that it was given.
        if not isinstance(tensor, nn.Parameter) and (name := next(found, None)):
            vars(tensor)["_outdated_name"] = name
            set_mixin(tensor, _Outdated)


class _Outdated(torch.Tensor):
    """A tensor that would follow a parameter in PyTorch, and cannot."""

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
            "the engine has since cast, moved or sharded that, and updated it. For the old values, "
            "clone it before the first step. For the new ones, read the parameter, at stage 3 in "
            "zerocore.zero.GatheredParameters."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self._outdated_name} from before `initialize`>"


def _tensors_over(storages: Sequence[torch.UntypedStorage]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each with the index of its storage. A storage has no list of them, so this is slow."""
    indices = {storage_id(_over(storage)): index for index, storage in enumerate(storages)}
    for each in gc.get_objects() if indices else ():
        if issubclass(type(each), torch.Tensor):
            with as_plain_tensors():
                index = indices.get(storage_id(each)) if has_storage(each) else None
            if index is not None:
                yield each, index


def _bytes_of(tensor: torch.Tensor) -> range:
    """From its first element to its last, in its storage."""
    with as_plain_tensors():
        first, steps = int(tensor.storage_offset()), zip(tensor.shape, tensor.stride(), strict=True)
        last = first + sum((length - 1) * stride for length, stride in steps)
        return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _over(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
