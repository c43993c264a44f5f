"""Splitting a model's weights among tensor-parallel ranks, before ZeRO shards each part."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from zerocore.accelerator import get_accelerator
from zerocore.comm.collectives import as_bytes
from zerocore.comm.communicators import get_communicators
from zerocore.comm.control import Control
from zerocore.config import Config
from zerocore.errors import ConfigError, RankMismatchError, UnsupportedError
from zerocore.parallel.mesh import Mesh, script_group, world_control
from zerocore.parallel.placement import find_marks
from zerocore.parallel.tensor.plan import plan_layers
from zerocore.parallel.tensor.splits import (
    Split,
    find_splits,
    is_distributed,
    request_size,
    requested_size,
)
from zerocore.torch_internals import tree_leaves
from zerocore.zero.adoption import current_value, make_ordinary
from zerocore.zero.fingerprint import digests, fingerprint
from zerocore.zero.params import lookup
from zerocore.zero.stage3.init import shard_alone
from zerocore.zero.stage3.sharded_param import is_sharded


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: Any = None, config: Any = None, **kwargs: Any
) -> nn.Module:
    """Have `initialize` split the model among `tp_size` ranks. The config there sets the dtype."""
    if kwargs.get("tp_group") is not None and kwargs["tp_group"].size() != tp_size:
        raise ConfigError(f"tp_size is {tp_size}, and tp_group has {kwargs['tp_group'].size()}.")
    if tp_size > 1:
        request_size(model, tp_size)
    return model


def tensor_parallel_size(model: nn.Module, config: Config) -> int:
    """What the model and the config agree on."""
    requested, configured = requested_size(model), config.tensor_parallel.autotp_size
    if min(requested, configured) > 1 and requested != configured:
        raise ConfigError(
            f"tensor_parallel.autotp_size is {configured}, but the model is for {requested} "
            "tensor-parallel ranks. Make them equal, or remove the key."
        )
    return max(requested, configured)


def split_model(
    model: nn.Module, optimizer: Optimizer | None, mesh: Mesh, mpu: Any, config: Config
) -> None:
    """Leave each rank its part of the first one's weights, unless that is done. Collective."""
    from torch.distributed.device_mesh import DeviceMesh

    from zerocore.parallel.tensor import layers  # It imports DTensor, which takes a second.

    group, control = script_group(mpu, "tensor"), world_control("initialize")
    control.run(lambda: _check(model, mesh, config))
    if find_splits(model):
        return
    parts: dict[torch.Tensor, nn.Parameter] = {}
    if is_by_script := any(map(is_distributed, model.parameters())):
        parts = control.run(lambda: layers.take_over(model))
    else:
        planned = control.run(lambda: plan_layers(model, group.size()))
        _end_earlier_engines(model)
        layers.parallelize(planned, DeviceMesh.from_group(group, get_accelerator().device().type))
    splits = find_splits(model)
    communicators = get_communicators()
    collectives = communicators.collectives(mesh.order, [(mesh.rank,)])
    for name, parameter in model.named_parameters():
        split = splits.get(id(parameter))
        if is_by_script and split is not None:
            continue
        fragment = lookup(parameter)
        home = fragment.bucket.home if fragment and is_sharded(parameter) else None
        make_ordinary(parameter, _own_part(parameter, split, group))
        if home is not None:  # At once, since the unsharded model may not fit.
            shard_alone(parameter, name, collectives, home)
    for buffer in (each for each in model.buffers() if type(each) is torch.Tensor):
        buffer.copy_(_from_first(buffer, group))
    _share_generators(group)
    if optimizer is not None:
        _give_parts(optimizer, parts, splits)


class FirstForward:
    """Has the ranks that split a layer begin alike, since their outputs are added."""

    def __init__(self, mesh: Mesh, mpu: Any) -> None:
        self._control: Control | None = None
        if mesh.splits_layers:
            self._control = Control("forward", [get_communicators().order(mesh.model)])
            self._group = script_group(mpu, "tensor")

    def __call__(self, *inputs: Any) -> None:
        if (control := self._control) is None:
            return
        self._control = None
        tensors = [each for each in tree_leaves(inputs) if type(each) is torch.Tensor]
        by_rank = control.all_gather_object(digests([fingerprint(each) for each in tensors]))
        first, *others = by_rank
        if other := next((rank for rank in others if by_rank[rank] != by_rank[first]), None):
            raise RankMismatchError(
                f"Ranks {first} and {other} split the same layers, but have different inputs. "
                "Choose samples by engine.mpu.get_data_parallel_rank(), or use the engine's loader."
            )
        _share_generators(self._group)  # Again, as scripts seed by rank after `initialize` too.


def _check(model: nn.Module, mesh: Mesh, config: Config) -> None:
    if len(mesh.model) != mesh.tensor_parallel_size:
        raise UnsupportedError("Tensor parallelism cannot be combined with a pipeline's mpu.")
    if config.zero_optimization.zenflow is not None or find_marks(model):
        raise UnsupportedError(
            "Tensor parallelism cannot be combined with ZenFlow or mark_local. Remove one."
        )
    meshes = [each.device_mesh for each in model.parameters() if is_distributed(each)]  # type: ignore[attr-defined]
    for each in {*meshes, *(split.mesh for split in find_splits(model).values())}:
        if each.ndim == 1 and (ranks := each.mesh.tolist()) != list(mesh.model):
            raise ConfigError(
                f"The model is split over ranks {ranks}, and the tensor-parallel group is "
                f"{list(mesh.model)}. Make it the last dimension of your mesh, or pass an mpu."
            )


def _end_earlier_engines(model: nn.Module) -> None:
    for fragment in filter(None, map(lookup, model.parameters())):
        if fragment.bucket.model is not None:
            fragment.bucket.model.close()


def _own_part(parameter: nn.Parameter, split: Split | None, group: Any) -> torch.Tensor:
    value = current_value(parameter)
    whole = value if is_sharded(parameter) else _from_first(value, group)
    part = whole if split is None else split.cut(whole)
    return part.to(value.device, copy=True, memory_format=torch.contiguous_format)


def _give_parts(
    optimizer: Optimizer, parts: dict[torch.Tensor, nn.Parameter], splits: dict[int, Split]
) -> None:
    """The optimizer was made for the whole parameters, and may have state for them."""
    for group in optimizer.param_groups:
        group["params"][:] = [parts.get(each, each) for each in group["params"]]
    for old in list(optimizer.state):
        new = parts.get(old, old)
        if split := splits.get(id(new)):
            state = optimizer.state.pop(old)
            optimizer.state[new] = {key: split.own_part(value) for key, value in state.items()}


def _from_first(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    copy = tensor.to(get_accelerator().device(), copy=True, memory_format=torch.contiguous_format)
    dist.broadcast(as_bytes(copy.view(-1)), group=group, group_src=0)
    return copy


def _share_generators(group: Any) -> None:
    """Dropout on the activations that all these ranks hold must drop the same elements."""
    accelerator = get_accelerator()
    torch.set_rng_state(_from_first(torch.get_rng_state(), group).cpu())
    accelerator.set_rng_state(_from_first(accelerator.get_rng_state(), group).cpu())
