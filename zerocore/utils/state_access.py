"""Reading and editing gradients, master weights and optimizer state, wherever they live.

A *full* value has the parameter's shape, and all ranks that share the parameter make the call.
A *local* value is this rank's flat fragment, which may be empty. Getters return copies.
Gradients are averaged over ranks and micro-batches, and still carry the loss scale.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch

from zerocore.errors import UsageError
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import PENDING_MASTER, FragmentState, ShardOptimizer
from zerocore.zero.params import Fragment, lookup, lookup_trained

Tensor = torch.Tensor


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """The master weights. None for a parameter that is neither trained nor sharded."""
    call = "safe_get_full_fp32_param"
    if lookup_trained(param) is None and (frozen := lookup(param)):
        value = frozen.bucket.read(frozen.index)
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return value.float() if is_narrow else value.clone()
    if lookup_trained(param) is None:
        return None
    fragment = _fragment(param, call)
    with _writing_shards(fragment, call):
        return fragment.all_gather(_snapshot(fragment).master)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the master weights, and with them the weights that forward reads."""
    fragment = _fragment(param, "safe_set_full_fp32_param")
    own = _own_part(fragment, value)
    _write_master(fragment, own, "safe_set_full_fp32_param")


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    """This rank's slice of the master weights."""
    fragment = _fragment(param, "safe_get_local_fp32_param")
    if not fragment.bucket.plan.sharding.reshards:  # Or a peer might be reading.
        fragment.bucket.adopt_edits()
    return _copy(fragment, _optimizer(fragment).snapshot(fragment).master)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set this rank's slice of the master weights. All ranks call it, since all read the result."""
    fragment = _fragment(param, "safe_set_local_fp32_param")
    _write_master(fragment, _checked_slice(fragment, value), "safe_set_local_fp32_param")


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The gradient, between backward and step. None if no rank has used the parameter."""
    if lookup_trained(param) is None:
        return param.grad
    fragment = _fragment(param, "safe_get_full_grad")
    _model(fragment).reducer.visible.apply_edits(keep_assigned=True)
    _barrier(fragment, "safe_get_full_grad")
    gradient = _gradient(fragment, "safe_get_full_grad").to(fragment.bucket.plan.master_dtype)
    return fragment.all_gather(gradient) if fragment.is_used else None


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Replace the gradient, between backward and step."""
    fragment = _fragment(param, "safe_set_full_grad")
    _write_gradient(fragment, _own_part(fragment, value), "safe_set_full_grad")


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """This rank's slice of the gradient. None if no rank has used the parameter."""
    fragment = _fragment(param, "safe_get_local_grad")
    gradient = _gradient(fragment, "safe_get_local_grad").to(fragment.bucket.plan.master_dtype)
    return _copy(fragment, gradient) if fragment.is_used else None


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    """Replace this rank's slice of the gradient."""
    fragment = _fragment(param, "safe_set_local_grad")
    _write_gradient(fragment, _checked_slice(fragment, value), "safe_set_local_grad")


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor | None]
) -> None:
    """Replace each gradient with `update_func(gradient, parameter)`, or with its edit in place."""
    for param in param_list:
        if (
            lookup_trained(param) is not None
            and (gradient := safe_get_full_grad(param)) is not None
        ):
            updated = update_func(gradient, param)
            safe_set_full_grad(param, gradient if updated is None else updated)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """State such as "exp_avg", once the parameter has been updated. None if it is not trained."""
    if lookup_trained(param) is None:
        return None
    fragment = _fragment(param, "safe_get_full_optimizer_state")
    _barrier(fragment, "safe_get_full_optimizer_state")
    if _optimizer(fragment).owner_of(fragment) is not None:
        return _optimizer(fragment).owned_state(fragment, optim_state_key)[0]
    return fragment.all_gather(_state_with(fragment, optim_state_key).elements[optim_state_key])


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replace state such as "exp_avg"."""
    fragment = _fragment(param, "safe_set_full_optimizer_state")
    own = _own_part(fragment, value)
    if _optimizer(fragment).owner_of(fragment) is None:
        _write_state(fragment, optim_state_key, own)
        return
    _barrier(fragment, "safe_set_full_optimizer_state")
    if (whole := _optimizer(fragment).owned_state(fragment, optim_state_key)[1]) is not None:
        whole.copy_(fragment.info.flatten(value.detach()))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    """This rank's slice of state such as "exp_avg"."""
    fragment = _fragment(param, "safe_get_local_optimizer_state")
    return _copy(fragment, _state_with(fragment, optim_state_key).elements[optim_state_key])


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replace this rank's slice of state such as "exp_avg"."""
    fragment = _fragment(param, "safe_set_local_optimizer_state")
    _write_state(fragment, optim_state_key, _checked_slice(fragment, value))


def _fragment(param: Tensor, call: str) -> Fragment:
    fragment = lookup_trained(param)
    if fragment is None:
        raise UsageError(
            f"{call} is valid after `initialize`, for a parameter that the engine's optimizer "
            "trains. Edit a frozen one in place, inside zero.GatheredParameters at stage 3."
        )
    return fragment


def _model(fragment: Fragment) -> ShardedModel:
    assert fragment.bucket.model is not None
    return fragment.bucket.model


def _optimizer(fragment: Fragment) -> ShardOptimizer:
    optimizer = _model(fragment).optimizer
    assert optimizer is not None
    return optimizer


def _barrier(fragment: Fragment, call: str) -> None:
    fragment.bucket.group.barrier(f"{call}({fragment.info.name})")


def _writing_shards(fragment: Fragment, call: str) -> AbstractContextManager[None]:
    return fragment.bucket.group.writing_shards(f"{call}({fragment.info.name})")


def _snapshot(fragment: Fragment) -> FragmentState:
    """The fragment's state, with any edit that the script has made to the parameter."""
    fragment.bucket.adopt_edits()
    return _optimizer(fragment).snapshot(fragment)


def _write_master(fragment: Fragment, own: Tensor, call: str) -> None:
    optimizer = _optimizer(fragment)
    if not fragment.info.placement.is_local:  # The other ranks have no such call to make.
        optimizer.flush()
    with _writing_shards(fragment, call):
        state = _snapshot(fragment)
        state.stored_master = state.master.copy_(own)
        state.elements.pop(PENDING_MASTER, None)
        optimizer.restore(fragment, state)
        fragment.bucket.write(fragment.index, fragment.all_gather(state.master))
        fragment.bucket.adopt_edits()


def _gradient(fragment: Fragment, call: str) -> Tensor:
    reducer = _model(fragment).reducer
    if not reducer.has_run:
        raise UsageError(
            f"{call}({fragment.info.name}) is valid between backward() and step(), and there has "
            "been no backward since the last update."
        )
    if reducer.has_local_sums:
        raise UsageError(
            f"At stages 0 and 1, {call}({fragment.info.name}) is valid only after the window's "
            "last backward, outside no_sync(). Test engine.is_gradient_accumulation_boundary() "
            "first."
        )
    reducer.visible.apply_edits(keep_assigned=True)
    if reducer.is_unaveraged:
        reducer.visible.questions.complete_shards()
    reducer.drain()
    return fragment.grad


def _write_gradient(fragment: Fragment, own: Tensor, call: str) -> None:
    gradient = _gradient(fragment, call)
    _model(fragment).reducer.visible.shards_change()
    fragment.bucket.grad_shard.mark_used(fragment.index)
    gradient.copy_(own)


def _state_with(fragment: Fragment, key: str) -> FragmentState:
    name, optimizer = fragment.info.name, _optimizer(fragment)
    if optimizer.owner_of(fragment) is not None:
        raise UsageError(
            f"One rank has all of the optimizer state of {name}. Use safe_get_full_optimizer_state "
            "and safe_set_full_optimizer_state, or optimizer.state."
        )
    optimizer.adopt_state_edits()
    state = optimizer.snapshot(fragment)
    if not state.elements:
        raise UsageError(
            f"{name} has no optimizer state. It is valid after the first step() that updates the "
            "parameter, with an optimizer that keeps state."
        )
    if key not in state.elements:
        raise UsageError(
            f"{name} has no per-element optimizer state {key!r}. Use one of {list(state.elements)}."
        )
    return state


def _write_state(fragment: Fragment, key: str, own: Tensor) -> None:
    _state_with(fragment, key)
    _optimizer(fragment).write_state(fragment, key, own)


def _copy(fragment: Fragment, own: Tensor) -> Tensor:
    return own.to(fragment.bucket.group.device, copy=True)


def _own_part(fragment: Fragment, value: Tensor) -> Tensor:
    info = fragment.info
    if value.shape not in (info.shape, (info.shape.numel(),)):
        raise UsageError(
            f"{info.name} has shape {list(info.shape)}, but the value has {list(value.shape)}."
        )
    return info.flatten(value.detach())[fragment.elements]


def _checked_slice(fragment: Fragment, value: Tensor) -> Tensor:
    if value.numel() != fragment.numel:
        raise UsageError(
            f"This rank owns {fragment.numel} elements of {fragment.info.name}, but the value "
            f"has {value.numel()}. Start from what the local getter returns."
        )
    return value.detach().reshape(-1)
