"""Gathering a running model's whole weights on its first rank."""

from typing import Any

import torch

from zerocore.checkpoint.training_state import TrainingState
from zerocore.log import warn_once
from zerocore.zero.weights import current_value


def consolidated_state_dict(
    engine: TrainingState, call: str, exclude_frozen: bool
) -> dict[str, Any] | None:
    """The module's `state_dict`, on the host of the first data-parallel rank. Collective.

    The other ranks get None, and hold one parameter at a time.
    """
    model, optimizer = engine.sharded, engine.shard_optimizer
    first = model.coordinator.ranks[0]
    is_first = model.topology.rank == first
    with model.coordinator.fence(call):
        model.settle()

    values = {}
    for piece in sorted(model.pieces(), key=lambda piece: piece.bucket.weights.key):
        entry = piece.entry
        if optimizer is not None and first in entry.ranks:
            whole = piece.assemble(optimizer.exported_master(piece).to(entry.flat_dtype))
            if is_first:
                values[id(entry.parameter)] = whole.cpu()
    for entry in model.entries if is_first else ():  # Peers serve these reads from the meeting.
        if not entry.is_trained:
            if exclude_frozen and not entry.parameter.requires_grad:
                continue
            values[id(entry.parameter)] = current_value(entry.parameter).to("cpu", copy=True)
        if entry.is_local:
            warn_once(
                f"{call} has only the first rank's copy of local parameters. Use save_checkpoint "
                "to keep every rank's."
            )
    model.coordinator.meet(call)
    if not is_first:
        return None

    state = engine.module.state_dict(keep_vars=True)
    # A `state_dict` of the model's own may rename parameters, or detach them.
    keys = {name: id(e.parameter) for e in model.entries for name in (e.name, *e.aliases)}
    parameters = set(keys.values())
    for name, value in list(state.items()):
        if (key := keys.get(name, id(value))) in values:
            state[name] = values[key]
        elif key in parameters:
            del state[name]
        elif torch.is_tensor(value):
            state[name] = value.detach().to("cpu", copy=True)
    return state
