"""Reading the facts about a model's parameters, which training, checkpoints and planning share."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from zerocore.config import Config
from zerocore.errors import UsageError
from zerocore.parallel.mesh import Mesh
from zerocore.parallel.placement import Placer, find_marks
from zerocore.parallel.tensor.splits import find_splits
from zerocore.zero.blocks import find_blocks
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import weight_dtype
from zerocore.zero.stage3.sharded_param import full_shape

ParamGroups = Sequence[Mapping[str, Any]]


def describe_parameters(
    model: nn.Module,
    param_groups: ParamGroups,
    mesh: Mesh,
    config: Config,
    has_state: Container[int] = (),
    left_alone: Container[int] = (),
) -> list[ParamInfo]:
    """Each parameter of the model, but for those `left_alone`, then any only the optimizer has.

    A frozen parameter counts as trained if its id is in `has_state`, so that it keeps that state.
    Nothing is changed or allocated here, so the model may be on the meta device.
    """
    parameters: dict[int, nn.Parameter] = {}
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in left_alone:
            continue
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} has no shape yet. Run one forward before `initialize`.")
        parameters[id(parameter)] = parameter
        names[id(parameter)].append(name)
    blocks, dtype = find_blocks(model), weight_dtype(config)
    units = {key: _unit_of(aliases, blocks) for key, aliases in names.items()}
    own_dtypes = {}
    for module in model.modules():
        for key in map(id, module.parameters(recurse=False)):
            if isinstance(module, torch.jit.ScriptModule):  # No hook can unshard for it.
                units.pop(key, None)
            statistics = getattr(module, "running_mean", None)
            if dtype and isinstance(statistics, torch.Tensor):  # Its kernels need both alike.
                own_dtypes[key] = statistics.dtype

    group_indices = {}
    for group_index, group in enumerate(param_groups):
        for position, parameter in enumerate(group["params"]):
            if id(parameter) not in parameters:
                parameters[id(parameter)] = parameter
                names[id(parameter)].append(f"param_groups.{group_index}.{position}")
            if parameter.requires_grad or id(parameter) in has_state:
                group_indices[id(parameter)] = group_index

    splits = {key: split for key, split in find_splits(model).items() if split.dim is not None}
    marks, placer, infos = find_marks(model), Placer(mesh, config), []
    for key, parameter in parameters.items():
        name, *aliases = names[key]
        split = splits.get(key)
        infos.append(
            ParamInfo(
                parameter,
                name,
                full_shape(parameter),
                own_dtypes.get(key, dtype)
                if dtype and parameter.is_floating_point()
                else parameter.dtype,
                placer.place(parameter, name, marks, is_split=split is not None),
                aliases=tuple(aliases),
                group_index=group_indices.get(key),
                unit=units.get(key),
                split=split,
            )
        )
    return infos


def _unit_of(names: Sequence[str], blocks: Mapping[str, nn.Module]) -> str:
    """The block that holds the parameter under all its names, or else its own module."""
    holders = {_block_of(name, blocks) for name in names}
    only = holders.pop() if len(holders) == 1 else None
    return only or names[0].rpartition(".")[0]


def _block_of(name: str, blocks: Mapping[str, nn.Module]) -> str | None:
    while name := name.rpartition(".")[0]:
        if name in blocks:
            return name
    return None
