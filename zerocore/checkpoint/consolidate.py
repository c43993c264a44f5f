"""Gathering a running model's full weights on its first rank."""

from typing import Any

import torch
from torch import nn

from zerocore.log import warn_once
from zerocore.op_builder import SplitMaster
from zerocore.zero.adoption import current_value
from zerocore.zero.model import ShardedModel
from zerocore.zero.params import ParamInfo
from zerocore.zero.stage3.sharded_param import is_sharded


def consolidated_state_dict(
    model: ShardedModel, call: str, exclude_frozen: bool
) -> dict[str, Any] | None:
    """The module's `state_dict`, on the host of the first data-parallel rank. Collective.

    The other ranks get None, and hold one parameter at a time.
    """
    optimizer, first = model.optimizer, model.mesh.shard[0]
    is_first = model.mesh.rank == first
    with model.collectives.writing_shards(call):
        model.adopt_edits()

    values: dict[int, torch.Tensor] = {}
    is_kept = is_first and (not model.mesh.splits_layers or model.mesh.rank == model.mesh.model[0])

    def keep(info: ParamInfo, own: torch.Tensor) -> None:
        whole = info.split.join(own.to(model.device)) if info.split else own
        if is_kept:
            values[id(info.parameter)] = whole.to("cpu", copy=not info.is_trained)

    for fragment in sorted(model.fragments(), key=lambda fragment: fragment.bucket.key):
        info = fragment.info
        if optimizer is not None and first in info.placement.ranks:
            flushed = optimizer.flushed_master(fragment)
            master = optimizer.snapshot(fragment).stored_master if flushed is None else flushed
            own = master.weight if isinstance(master, SplitMaster) else master.to(info.flat_dtype)
            whole = fragment.all_gather(own)
            is_current = flushed is None and not is_sharded(info.parameter)
            if is_first and is_current:
                whole.copy_(info.parameter.detach())  # This rank alone may have edited it.
            if is_first:
                keep(info, whole)
    for info in model.infos if is_first else ():  # Peers serve these reads from the barrier.
        if not info.is_trained:
            if exclude_frozen and not info.parameter.requires_grad:
                continue
            keep(info, current_value(info.parameter))
        if info.placement.is_local:
            warn_once(
                f"{call} has only the first rank's copy of local parameters. Use save_checkpoint "
                "to keep every rank's."
            )
    model.order.barrier(call)
    if not is_kept:
        return None

    state = _state_with_every_parameter(model)
    # A `state_dict` of the model's own may rename parameters, or detach them.
    keys = {name: id(e.parameter) for e in model.infos for name in (e.name, *e.aliases)}
    parameters = set(keys.values())
    for name, value in list(state.items()):
        if (key := keys.get(name, id(value))) in values:
            state[name] = values[key]
        elif key in parameters:
            del state[name]
        elif torch.is_tensor(value):
            state[name] = value.detach().to("cpu", copy=True)
    return state


def _state_with_every_parameter(model: ShardedModel) -> dict[str, Any]:
    """At stage 3 DeepSpeed goes past a `state_dict` of the model's own, which trainers count on."""
    module = model.module
    if model.stage < 3 or type(module).state_dict is nn.Module.state_dict:
        return module.state_dict(keep_vars=True)
    state: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
    for path, part in module.named_modules(remove_duplicate=False):
        buffers = part.named_buffers(recurse=False, remove_duplicate=False)
        state |= {
            f"{path}.{name}".lstrip("."): buffer
            for name, buffer in buffers
            if name not in part._non_persistent_buffers_set
        }
    return state
