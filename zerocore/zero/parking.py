"""`offload_states` and `reload_states`: lending the device's memory to something else."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.errors import UsageError
from zerocore.zero.model import ShardedModel


class OffloadStateTypeEnum(str, Enum):
    """The kinds of state, under DeepSpeed's names."""

    optim_states = "optim_states"
    hp_params = "hp_params"  # Master copies. In fp32 there are none besides the weights.
    lp_params = "lp_params"  # Weights.
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"  # Here the same as lp_grads.


def park(model: ShardedModel, include: Iterable[Any] | None, pin_memory: bool) -> None:
    """Move state that is on the device to the host. Collective."""
    try:
        kinds = set(map(OffloadStateTypeEnum, OffloadStateTypeEnum if include is None else include))
    except ValueError as error:
        choices = ", ".join(kind.value for kind in OffloadStateTypeEnum)
        raise UsageError(f"offload_states: {error}. Choose from {choices}.") from None
    if OffloadStateTypeEnum.contiguous_grad_buffer in kinds:
        kinds.add(OffloadStateTypeEnum.lp_grads)

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        host = get_accelerator().empty_host(tensor.numel(), tensor.dtype, pin_memory)
        return host.copy_(tensor)

    names = {kind.value for kind in kinds} - model.parked
    if model.optimizer is not None and "optim_states" in names:
        model.optimizer.leave_device()
    _move(model, names, to_host, "offload_states")
    model.parked |= names
    get_accelerator().empty_cache()


def unpark(model: ShardedModel) -> None:
    """Bring back what `park` moved. Collective."""
    _move(model, model.parked, lambda tensor: tensor.to(model.device, copy=True), "reload_states")
    model.parked = set()


def _move(
    model: ShardedModel, kinds: set[str], move: Callable[[torch.Tensor], torch.Tensor], call: str
) -> None:
    """Replace the tensors of `kinds` that belong on the device."""
    with model.coordinator.fence(call):
        model.reducer.settle_shards(hide=True)
        model.settle()
        if "lp_params" in kinds:
            for weights in model.weights:
                if not weights.plan.offload.weights:
                    weights.relocate(move(weights.kept), to_host=call == "offload_states")
        for bucket in model.buckets:
            offload = bucket.weights.plan.offload
            has_own_master = bucket.master is not bucket.updated_weights
            if "hp_params" in kinds and has_own_master and not offload.state:
                bucket.master = move(bucket.master)
            if "lp_grads" in kinds and not offload.gradient:
                bucket.gradient = move(bucket.gradient)
            bucket.follow_moved_buffers()
            for piece in bucket.pieces if "optim_states" in kinds and not offload.state else ():
                for key, value in piece.state.items():
                    if piece.is_per_element(value):
                        piece.state[key] = move(value)
    model.exchange_locations(call)
