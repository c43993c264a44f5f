"""`offload_states` and `reload_states`: lending the device's memory to something else."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.errors import UsageError
from zerocore.zero.model import ShardedModel
from zerocore.zero.store import GRAD, MASTER, PARAM, Store, Tier, state_name


class OffloadStateTypeEnum(str, Enum):
    """The kinds of state, under DeepSpeed's names."""

    optim_states = "optim_states"
    hp_params = "hp_params"  # Master copies. In fp32 there are none besides the weights.
    lp_params = "lp_params"  # Weights.
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"  # Here the same as lp_grads.


_BUFFERS = {"hp_params": MASTER, "lp_params": PARAM, "lp_grads": GRAD}


def offload_states(model: ShardedModel, include: Iterable[Any] | None, pin_memory: bool) -> None:
    """Move state that is on the device to the host. Collective."""
    try:
        kinds = set(map(OffloadStateTypeEnum, OffloadStateTypeEnum if include is None else include))
    except ValueError as error:
        choices = ", ".join(kind.value for kind in OffloadStateTypeEnum)
        raise UsageError(f"offload_states: {error}. Choose from {choices}.") from None
    if OffloadStateTypeEnum.contiguous_grad_buffer in kinds:
        kinds.add(OffloadStateTypeEnum.lp_grads)
    new = {kind.value for kind in kinds} - model.offloaded

    def offload(store: Store) -> None:
        names = {_BUFFERS.get(kind) for kind in new}
        if "optim_states" in new:
            names |= {name for name in store.declared if name.startswith(state_name(""))}
        store.offload([name for name in store.declared if name in names], pin_memory)

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        return get_accelerator().empty_host(len(tensor), tensor.dtype, pin_memory).copy_(tensor)

    _move(model, new, offload, to_host, "offload_states")
    model.offloaded |= new
    get_accelerator().empty_cache()


def reload_states(model: ShardedModel) -> None:
    """Bring back what `offload_states` moved. Collective."""
    kinds = model.offloaded
    _move(model, kinds, Store.reload, lambda t: t.to(model.device, copy=True), "reload_states")
    model.offloaded = set()


def _move(
    model: ShardedModel,
    kinds: set[str],
    move_store: Callable[[Store], None],
    move_tensor: Callable[[torch.Tensor], torch.Tensor],
    call: str,
) -> None:
    with model.collectives.writing_shards(call):
        model.reducer.drain()
        model.reducer.visible.hide()
        model.adopt_edits()
        for bucket in model.buckets:
            move_store(bucket.store)
            if "lp_params" in kinds:
                bucket.follow_store()
        if model.optimizer is not None and "optim_states" in kinds:
            is_on_device = model.optimizer_tier is Tier.DEVICE
            model.optimizer.move_state(move_tensor if is_on_device else lambda tensor: tensor)
    model.register_shards(call)
