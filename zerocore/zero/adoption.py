"""Moving a model's tensors into buckets and onto the device, one bucket at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.group import Group
from zerocore.errors import UnsupportedError, UsageError
from zerocore.zero.registry import Entry
from zerocore.zero.released import is_released
from zerocore.zero.weights import Weights, current_value, forget_slot, make_ordinary

_WORTH_RETURNING = 2**18  # Elements.


def check_adoptable(entries: Sequence[Entry]) -> None:
    """Refuse parameters that a bucket cannot stand in for."""
    by_address: dict[int, Entry] = {}
    for entry in entries:
        parameter = entry.parameter
        if parameter.is_meta:
            raise UsageError(
                f"{entry.name} is on the meta device and has no values. Load or initialize it "
                "first, or build the model under zero.Init."
            )
        if not entry.is_trained or is_released(parameter) or not entry.numel:
            continue
        if parameter.layout != torch.strided or not torch._C._has_storage(parameter):
            raise UnsupportedError(
                f"{entry.name} is not a dense tensor. Freeze it, or make it one."
            )
        if (other := by_address.setdefault(parameter.data_ptr(), entry)) is not entry:
            raise UnsupportedError(
                f"{other.name} and {entry.name} are two parameters over the same memory. Tie them "
                "by using one object for both (`a.weight = b.weight`), or clone one."
            )


def fill(weights: Weights, stage: int) -> None:
    """Take the first rank's values into `weights`, and make the parameters its own."""
    plan, sharers = weights.plan, weights.sharers
    whole = weights.kept
    if plan.sharding.weight_shards > 1 or weights.is_on_host:
        whole = torch.zeros(plan.numel, dtype=plan.dtype, device=sharers.device)
    for entry, span in zip(plan.entries, plan.spans, strict=True):
        whole[span.start : span.stop] = entry.flatten(current_value(entry.parameter))
    sharers.broadcast(whole, sharers.ranks[0])
    if whole is not weights.kept:
        weights.kept.copy_(whole[weights.kept_range.start : weights.kept_range.stop])

    for entry in plan.entries:
        entry.parameter.grad = None
    weights.adopt_parameters()
    if stage == 3:
        weights.publish_for_other_libraries()
    else:
        for entry in plan.entries:
            forget_slot(entry.parameter)


def adopt_unbucketed(entry: Entry, groups: Mapping[tuple[int, ...], Group]) -> None:
    """Move, cast and broadcast a parameter that needs no bucket."""
    sharers = groups[entry.ranks]
    copy = is_released(entry.parameter)  # Not a view of another bucket's gathered buffer.
    make_ordinary(entry.parameter, lambda value: value.to(sharers.device, entry.dtype, copy=copy))
    if sharers.size > 1 and entry.parameter.layout == torch.strided:
        flat = entry.flatten(entry.parameter.detach()).contiguous()
        sharers.broadcast(flat, sharers.ranks[0])
        if flat.data_ptr() != entry.parameter.data_ptr():
            entry.parameter.detach().copy_(entry.unflatten(flat))


def move_buffers(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Move the buffers to `device`. They keep their dtype unless one is given, and their values."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise UsageError(f"{name} is on the meta device and has no values. Load it first.")
        if nn.parameter.is_lazy(buffer):
            continue  # The registry names the layer's parameters.
        buffer.data = buffer.data.to(device, dtype if buffer.is_floating_point() else None)


def return_freed_memory(numel: int) -> None:
    """On the host, freed whole tensors would stay resident between the shards that outlive them."""
    if numel >= _WORTH_RETURNING and get_accelerator().device().type == "cpu":
        get_accelerator().empty_cache()
