"""What a module's `state_dict` and `load_state_dict` do while updates are pending.

A value of `state_dict` is a copy that has them. In PyTorch it would share its parameter's memory,
and scripts rely on that: so an edit of the copy is loaded, and from the next update on the copy
shares that memory after all.
"""

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.torch_internals import as_plain_tensors, has_storage, set_data, tree_leaves
from zerocore.zero.interception import set_mixin
from zerocore.zero.params import Fragment, lookup_trained
from zerocore.zero.stage3.sharded_param import is_sharded

if TYPE_CHECKING:
    from zerocore.optim.zenflow.optimizer import ZenFlow


class StateDicts:
    """The hooks on one model, and the copies that they have handed out."""

    def __init__(self, model: nn.Module) -> None:
        self._copies = weakref.WeakValueDictionary[int, "_Copy"]()
        self._hooks = ExitStack()
        for module in model.modules():
            is_trained = any(map(lookup_trained, module.parameters(recurse=False)))
            if is_trained and not isinstance(module, torch.jit.ScriptModule):
                # Plain functions, so that a copy of the model is an ordinary model.
                self._hooks.enter_context(module.register_state_dict_post_hook(_add_pending))
                self._hooks.enter_context(module.register_load_state_dict_pre_hook(_note_load))

    def hand_out(self, values: torch.Tensor, live: torch.Tensor, fragment: Fragment) -> "_Copy":
        """Have `values` stand for `live`, which shares the memory of the fragment's parameter."""
        set_mixin(values, _Copy)
        self._copies[id(values)] = copy = cast(_Copy, values)
        copy.live, copy.fragment = live, fragment
        return copy

    def release_copies(self) -> None:
        """The weights are about to change, and the copies are to follow."""
        for copy in list(self._copies.values()):
            live = copy.live
            vars(copy).clear()
            set_mixin(copy, None)
            set_data(copy, live)
        self._copies.clear()

    def close(self) -> None:
        """Remove the hooks."""
        self._hooks.close()


class _Copy(torch.Tensor):
    """A parameter's values with its pending updates, or a view of them."""

    live: torch.Tensor
    fragment: Fragment
    whole: "_Copy | None" = None  # Of a view.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Copy)]
        with as_plain_tensors():
            versions = [copy._version for copy in copies]
            result = func(*args, **kwargs or {})
            for copy, version in zip(copies, versions, strict=True):
                whole = copy if copy.whole is None else copy.whole
                if copy._version != version:
                    _load(whole)
                for view in tree_leaves(result):
                    if _is_new_view(view, copy):
                        set_mixin(view, _Copy)
                        view.whole = whole
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> torch.Tensor:
        with as_plain_tensors():
            return self.detach()


def add_change(weights: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """New weights. Where the script has edited them, the change goes on top, as when it lands."""
    before, after = before.to(weights.device), after.to(weights.device)
    changed = torch.where(weights == before, after, weights + (after - before))
    changed = torch.where(before == after, weights, changed)
    if weights.is_cpu:
        return changed
    # The copies of a large model must not take the memory that the next step needs.
    accelerator = get_accelerator()
    is_roomy = accelerator.available_memory() > accelerator.total_memory() // 4
    return changed if is_roomy else changed.cpu()


def _add_pending(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, parameter, fragment, optimizer in _trained(module, state, prefix):
        live = state[key]
        if live is parameter or is_sharded(parameter) or not _is_alias(live, parameter):
            continue
        tied = (each for each in state.values() if isinstance(each, _Copy))
        if fragment.info.aliases and (found := [c for c in tied if c.fragment is fragment]):
            state[key] = found[0]
        elif (values := optimizer.with_pending(fragment, live)) is not live:
            state[key] = optimizer.state_dicts.hand_out(values, live, fragment)


def _note_load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, parameter, fragment, optimizer in _trained(module, state, prefix):
        # At stage 3 an earlier hook has loaded the value, and put the parameter in its place.
        if is_sharded(parameter) or not _is_alias(state[key], parameter):
            optimizer.note_overwritten(fragment)


def _load(copy: _Copy) -> None:
    if isinstance(copy, _Copy):  # Or it has been released, and only a view of it is left.
        copy.live.copy_(copy.detach())
        if (optimizer := _optimizer_of(copy.fragment)) is not None:
            optimizer.note_overwritten(copy.fragment)


def _trained(
    module: nn.Module, state: dict[str, Any], prefix: str
) -> Iterable[tuple[str, nn.Parameter, Fragment, "ZenFlow"]]:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        fragment = lookup_trained(parameter)
        if fragment and prefix + name in state and (optimizer := _optimizer_of(fragment)):
            yield prefix + name, parameter, fragment, optimizer


def _optimizer_of(fragment: Fragment) -> "ZenFlow | None":
    model = fragment.bucket.model
    has_zenflow = model is not None and model.config.zero_optimization.zenflow is not None
    return cast("ZenFlow", model.optimizer) if model and has_zenflow else None


def _is_alias(value: Any, parameter: torch.Tensor) -> bool:
    with as_plain_tensors():
        return (
            torch.is_tensor(value)
            and has_storage(value)
            and (value.shape, value.data_ptr()) == (parameter.shape, parameter.data_ptr())
        )


def _is_new_view(value: Any, copy: _Copy) -> bool:
    is_plain = type(value) is torch.Tensor and has_storage(value)
    return is_plain and value.untyped_storage().data_ptr() == copy.untyped_storage().data_ptr()
