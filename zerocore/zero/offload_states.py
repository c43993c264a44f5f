"""`offload_states` and `reload_states`: lending the device's memory to something else."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.errors import UsageError
from zerocore.zero.model import ShardedModel
from zerocore.zero.store import (
    GRAD,
    MASTER,
    PARAM,
    REMAINDER,
    TIES,
    OffloadStateTypeEnum,
    Store,
    Tier,
    state_name,
)

_Kind = OffloadStateTypeEnum
_BUFFERS = {
    _Kind.hp_params: (MASTER, REMAINDER, TIES),
    _Kind.lp_params: (PARAM,),
    _Kind.lp_grads: (GRAD,),
}


def offload_states(model: ShardedModel, include: Iterable[Any] | None, pin_memory: bool) -> None:
    """Move state that is on the device to the host. Collective."""
    try:
        kinds = set(map(_Kind, _Kind if include is None else include))
    except ValueError as error:
        choices = ", ".join(kind.value for kind in _Kind)
        raise UsageError(f"offload_states: {error}. Choose from {choices}.") from None
    if _Kind.contiguous_grad_buffer in kinds:
        kinds.add(_Kind.lp_grads)
    new = kinds - model.offloaded

    def offload(store: Store) -> None:
        names = {name for kind in new for name in _BUFFERS.get(kind, ())}
        if _Kind.optim_states in new:
            names |= {name for name in store.declared if name.startswith(state_name(""))}
        store.offload([name for name in store.declared if name in names], pin_memory)

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        return get_accelerator().empty_host(len(tensor), tensor.dtype, pin_memory).copy_(tensor)

    _move(model, new, offload, to_host, "offload_states")
    model.offloaded |= new
    model.pins_offloaded = pin_memory
    get_accelerator().empty_cache()


def reload_states(model: ShardedModel) -> None:
    """Bring back what `offload_states` moved. Collective."""
    kinds = model.offloaded
    _move(model, kinds, Store.reload, lambda t: t.to(model.device, copy=True), "reload_states")
    model.offloaded = set()


@contextmanager
def reloaded(model: ShardedModel) -> Iterator[None]:
    """A block with the state on the device, where it stays after an error. Collective."""
    kinds = set() if model.is_closed else model.offloaded
    if kinds:
        reload_states(model)
    yield
    if kinds:
        offload_states(model, kinds, model.pins_offloaded)


def _move(
    model: ShardedModel,
    kinds: set[_Kind],
    move_store: Callable[[Store], None],
    move_tensor: Callable[[torch.Tensor], torch.Tensor],
    call: str,
) -> None:
    model.reducer.visible.apply_edits()
    with model.collectives.writing_shards(call):
        model.reducer.drain()
        model.reducer.visible.shards_change()
        model.adopt_edits()
        if model.optimizer is not None:
            model.optimizer.adopt_state_edits()
        for bucket in model.buckets:
            move_store(bucket.store)
            if _Kind.lp_params in kinds:
                bucket.follow_store()
        if model.optimizer is not None and _Kind.optim_states in kinds:
            is_on_device = model.optimizer_tier is Tier.DEVICE
            model.optimizer.move_state(move_tensor if is_on_device else lambda tensor: tensor)
            model.optimizer.show_state()
    model.register_shards(call)
