"""Moving a model's tensors into buckets and onto the device, one bucket at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.collectives import Collectives
from zerocore.comm.order import Order
from zerocore.comm.world import Ranks
from zerocore.errors import UnsupportedError, UsageError
from zerocore.torch_internals import has_storage
from zerocore.zero.bucket import Bucket
from zerocore.zero.params import ParamInfo, lookup
from zerocore.zero.stage3.sharded_param import is_sharded, to_unsharded
from zerocore.zero.store import PARAM

Reader = Callable[[nn.Parameter], torch.Tensor]

_WORTH_RETURNING = 2**18  # Elements.


def check_adoptable(infos: Sequence[ParamInfo]) -> None:
    """Refuse parameters that a bucket cannot stand in for."""
    by_address: dict[int, ParamInfo] = {}
    for info in infos:
        parameter = info.parameter
        if parameter.is_meta:
            raise UsageError(
                f"{info.name} is on the meta device and has no values. Load or initialize it "
                "first, or build the model under zero.Init."
            )
        if not info.is_trained or is_sharded(parameter) or not info.numel:
            continue
        if parameter.layout != torch.strided or not has_storage(parameter):
            raise UnsupportedError(f"{info.name} is not a dense tensor. Freeze it, or make it one.")
        if (other := by_address.setdefault(parameter.data_ptr(), info)) is not info:
            raise UnsupportedError(
                f"{other.name} and {info.name} are two parameters over the same memory. Tie them "
                "by using one object for both (`a.weight = b.weight`), or clone one."
            )


def current_value(parameter: nn.Parameter) -> torch.Tensor:
    """A parameter's value, for reading only. It is all-gathered if need be."""
    fragment = lookup(parameter)
    return parameter.detach() if fragment is None else fragment.bucket.read(fragment.index)


def reader_in_step_with(order: Order) -> Reader:
    """A `current_value` for ranks that read the parameters they share in one order.

    It needs no rounds, and all-gathers a bucket once for a run of its parameters.
    """
    last: dict[Ranks, tuple[Bucket, torch.Tensor]] = {}  # Apart, as local buckets differ by rank.

    def read(parameter: nn.Parameter) -> torch.Tensor:
        if not (fragment := lookup(parameter)) or not is_sharded(parameter):
            return parameter.detach()
        bucket, ranks = fragment.bucket, fragment.bucket.group.ranks
        if last.get(ranks, (None,))[0] is not bucket:
            last.pop(ranks, None)
            last[ranks] = bucket, bucket.gather(all_ranks_call=bucket.order is order)
        return bucket.plan.view(last[ranks][1], fragment.index)

    return read


def fill(bucket: Bucket, read: Reader = current_value) -> None:
    """Take the first rank's values into `bucket`, and make the parameters its own."""
    plan, group = bucket.plan, bucket.group
    if plan.sharding.param_shards > 1 or bucket.is_offloaded:
        unsharded = torch.zeros(plan.numel, dtype=plan.dtype, device=group.device)
    else:
        unsharded = bucket.store[PARAM].zero_()
    for info, span in zip(plan.infos, plan.spans, strict=True):
        unsharded[span.start : span.stop] = info.flatten(read(info.parameter))
    group.broadcast(unsharded, group.ranks[0])
    bucket.adopt(unsharded)


def make_ordinary(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """Turn any parameter into a plain one that holds `value`."""
    to_unsharded(parameter, value)
    if (fragment := lookup(parameter)) and fragment.bucket.model is None:
        fragment.bucket.give_up(fragment)


def adopt_unbucketed(info: ParamInfo, group: Collectives, read: Reader) -> None:
    """Move, cast and broadcast a parameter that needs no bucket."""
    parameter, fragment = info.parameter, lookup(info.parameter)
    copy = fragment is not None and fragment.bucket.model is None  # Not a view of an old bucket.
    make_ordinary(parameter, read(parameter).to(group.device, info.dtype, copy=copy))
    if group.size > 1 and parameter.layout == torch.strided:
        flat = info.flatten(parameter.detach()).contiguous()
        group.broadcast(flat, group.ranks[0])
        if flat.data_ptr() != parameter.data_ptr():
            parameter.detach().copy_(info.unflatten(flat))


def move_buffers(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Move the buffers to `device`. They keep their dtype unless one is given, and their values."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise UsageError(f"{name} is on the meta device and has no values. Load it first.")
        if nn.parameter.is_lazy(buffer):
            continue  # `describe_parameters` names the layer's parameters.
        buffer.data = buffer.data.to(device, dtype if buffer.is_floating_point() else None)


def return_freed_memory(numel: int) -> None:
    """On the host, freed full tensors would stay resident between the shards that outlive them."""
    if numel >= _WORTH_RETURNING and get_accelerator().device().type == "cpu":
        get_accelerator().empty_cache()
