"""Reading and editing gradients, master weights and optimizer state, wherever they live.

A *full* value has the parameter's shape, and all ranks that share the parameter make the call.
A *local* value is the flat slice that this rank owns, which may be empty. Getters return copies.
Gradients are averaged over ranks and micro-batches, and still carry the loss scale.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch

from zerocore.errors import UsageError
from zerocore.optim.interface import PENDING_MASTER, PieceState
from zerocore.zero.bucket import Piece, piece_of
from zerocore.zero.model import ShardedModel, owner_of
from zerocore.zero.weights import slot_of

Tensor = torch.Tensor


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """The master weights. None for a parameter that is neither trained nor sharded."""
    call = "safe_get_full_fp32_param"
    if piece_of(param) is None and (slot := slot_of(param)):
        value = slot.weights.read(slot.index)
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return value.float() if is_narrow else value.clone()
    if piece_of(param) is None:
        return None
    piece = _piece(param, call)
    with _fence(piece, call):
        return piece.assemble(_snapshot(piece).master)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the master weights, and with them the weights that forward reads."""
    piece = _piece(param, "safe_set_full_fp32_param")
    own = _own_part(piece, value)
    _write_master(piece, own, "safe_set_full_fp32_param")


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    """This rank's slice of the master weights."""
    piece = _piece(param, "safe_get_local_fp32_param")
    if not piece.bucket.weights.plan.sharding.releases:  # Or a peer might be reading.
        piece.bucket.settle()
    return _copy(piece, _owner(piece).optimizer.snapshot(piece).master)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set this rank's slice of the master weights. All ranks call it, since all read the result."""
    piece = _piece(param, "safe_set_local_fp32_param")
    _write_master(piece, _checked_slice(piece, value), "safe_set_local_fp32_param")


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The gradient, between backward and step. None if no rank has used the parameter."""
    if piece_of(param) is None:
        return param.grad
    piece = _piece(param, "safe_get_full_grad")
    _meet(piece, "safe_get_full_grad")
    gradient = _gradient(piece, "safe_get_full_grad")
    return piece.assemble(gradient.to(piece.master.dtype)) if piece.is_used else None


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Replace the gradient, between backward and step."""
    piece = _piece(param, "safe_set_full_grad")
    _write_gradient(piece, _own_part(piece, value), "safe_set_full_grad")


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """This rank's slice of the gradient. None if no rank has used the parameter."""
    piece = _piece(param, "safe_get_local_grad")
    gradient = _gradient(piece, "safe_get_local_grad")
    return _copy(piece, gradient.to(piece.master.dtype)) if piece.is_used else None


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    """Replace this rank's slice of the gradient."""
    piece = _piece(param, "safe_set_local_grad")
    _write_gradient(piece, _checked_slice(piece, value), "safe_set_local_grad")


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor | None]
) -> None:
    """Replace each gradient with `update_func(gradient, parameter)`, or with its edit in place."""
    for param in param_list:
        if piece_of(param) is not None and (gradient := safe_get_full_grad(param)) is not None:
            updated = update_func(gradient, param)
            safe_set_full_grad(param, gradient if updated is None else updated)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """State such as "exp_avg", once the parameter has been updated. None if it is not trained."""
    if piece_of(param) is None:
        return None
    piece = _piece(param, "safe_get_full_optimizer_state")
    _meet(piece, "safe_get_full_optimizer_state")
    return piece.assemble(_state_with(piece, optim_state_key).elements[optim_state_key])


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replace state such as "exp_avg"."""
    piece = _piece(param, "safe_set_full_optimizer_state")
    _write_state(piece, optim_state_key, _own_part(piece, value))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    """This rank's slice of state such as "exp_avg"."""
    piece = _piece(param, "safe_get_local_optimizer_state")
    return _copy(piece, _state_with(piece, optim_state_key).elements[optim_state_key])


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replace this rank's slice of state such as "exp_avg"."""
    piece = _piece(param, "safe_set_local_optimizer_state")
    _write_state(piece, optim_state_key, _checked_slice(piece, value))


def _piece(param: Tensor, call: str) -> Piece:
    piece = piece_of(param)
    if piece is None:
        raise UsageError(
            f"{call} is valid after `initialize`, for a parameter that the engine's optimizer "
            "trains. Edit a frozen one in place, inside zero.GatheredParameters at stage 3."
        )
    return piece


def _owner(piece: Piece) -> ShardedModel:
    owner = owner_of(piece.entry.parameter)
    assert owner is not None
    return owner


def _meet(piece: Piece, call: str) -> None:
    piece.bucket.weights.meet(f"{call}({piece.entry.name})")


def _fence(piece: Piece, call: str) -> AbstractContextManager[None]:
    return piece.bucket.weights.fence(f"{call}({piece.entry.name})")


def _snapshot(piece: Piece) -> PieceState:
    """The piece's state, with any edit that the script has made to the parameter itself."""
    piece.bucket.settle()
    return _owner(piece).optimizer.snapshot(piece)


def _write_master(piece: Piece, own: Tensor, call: str) -> None:
    optimizer = _owner(piece).optimizer
    if not piece.entry.is_local:  # The other ranks have no such call to make.
        optimizer.flush()
    with _fence(piece, call):
        state = _snapshot(piece)
        state.master.copy_(own)
        state.elements.pop(PENDING_MASTER, None)
        optimizer.restore(piece, state)
        piece.bucket.weights.write(piece.index, piece.assemble(state.master))
        piece.bucket.settle()


def _gradient(piece: Piece, call: str) -> Tensor:
    reducer = _owner(piece).reducer
    if not reducer.has_run:
        raise UsageError(
            f"{call}({piece.entry.name}) is valid between backward() and step(), and there has "
            "been no backward since the last update."
        )
    if reducer.is_holding:
        raise UsageError(
            f"At stages 0 and 1, {call}({piece.entry.name}) is valid only after the window's last "
            "backward, outside no_sync(). Test engine.is_gradient_accumulation_boundary() first."
        )
    reducer.settle_shards()
    return piece.gradient


def _write_gradient(piece: Piece, own: Tensor, call: str) -> None:
    gradient = _gradient(piece, call)
    piece.bucket.mark_used(piece.index)
    gradient.copy_(own)


def _state_with(piece: Piece, key: str) -> PieceState:
    name, state = piece.entry.name, _owner(piece).optimizer.snapshot(piece)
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


def _write_state(piece: Piece, key: str, own: Tensor) -> None:
    _state_with(piece, key)
    _owner(piece).optimizer.write_state(piece, key, own)


def _copy(piece: Piece, own: Tensor) -> Tensor:
    return own.to(piece.bucket.group.device, copy=True)


def _own_part(piece: Piece, value: Tensor) -> Tensor:
    entry = piece.entry
    if value.shape not in (entry.shape, (entry.shape.numel(),)):
        raise UsageError(
            f"{entry.name} has shape {list(entry.shape)}, but the value has {list(value.shape)}."
        )
    return entry.flatten(value.detach())[piece.elements]


def _checked_slice(piece: Piece, value: Tensor) -> Tensor:
    if value.numel() != piece.master.numel():
        raise UsageError(
            f"This rank owns {piece.master.numel()} elements of {piece.entry.name}, but the value "
            f"has {value.numel()}. Start from what the local getter returns."
        )
    return value.detach().reshape(-1)
