"""The facts about each parameter, gathered once. Training, checkpoints and planning read them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zerocore.errors import UsageError
from zerocore.zero.blocks import find_blocks
from zerocore.zero.placement import LocalMark, find_marks, mark_of
from zerocore.zero.released import full_shape


@dataclass(frozen=True, eq=False)
class Entry:
    """One parameter. Its flat form is row-major, with a complex number as two reals."""

    parameter: nn.Parameter
    name: str
    shape: torch.Size
    dtype: torch.dtype
    ranks: tuple[int, ...]  # The ranks that share this copy.
    aliases: tuple[str, ...] = ()  # Other names, if it is tied.
    is_local: bool = False
    group_index: int | None = None  # Its optimizer group; None if it is not trained.
    unit: str | None = None  # The module that it is gathered with; None if it stays whole.

    @property
    def is_trained(self) -> bool:
        """Whether it has a gradient, a master copy and optimizer state."""
        return self.group_index is not None

    @property
    def flat_dtype(self) -> torch.dtype:
        """The dtype of its flat form."""
        return self.dtype.to_real()

    @property
    def numel(self) -> int:
        """The length of its flat form."""
        return self.shape.numel() * (2 if self.dtype.is_complex else 1)

    def flatten(self, tensor: torch.Tensor) -> torch.Tensor:
        """The flat form of a tensor of this parameter's shape; a view where that is possible."""
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return real.reshape(-1)

    def unflatten(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of a flat form in this parameter's shape."""
        if self.dtype.is_complex:
            return torch.view_as_complex(flat.view(*self.shape, 2))
        return flat.view(self.shape)


def build_registry(
    model: nn.Module,
    param_groups: Sequence[Mapping[str, Any]],
    rank: int,
    data_parallel: tuple[int, ...],
    dtype: torch.dtype | None,
) -> list[Entry]:
    """An entry for each parameter of the model, then for any that only the optimizer has.

    `dtype`, if given, is what floating-point parameters are to become. Nothing is changed or
    allocated here, so the model may be on the meta device.
    """
    parameters: dict[int, nn.Parameter] = {}
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} has no shape yet. Run one forward before `initialize`.")
        parameters[id(parameter)] = parameter
        names[id(parameter)].append(name)
    blocks = find_blocks(model)
    units = {key: _unit_of(aliases, blocks) for key, aliases in names.items()}
    own_dtypes = {}
    for module in model.modules():
        for key in map(id, module.parameters(recurse=False)):
            if isinstance(module, torch.jit.ScriptModule):  # No hook can gather for it.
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
            if parameter.requires_grad:
                group_indices[id(parameter)] = group_index

    marks = find_marks(model)
    entries = []
    sharers: dict[LocalMark, tuple[int, ...]] = {}  # A mark's function is called once.
    for key, parameter in parameters.items():
        name, *aliases = names[key]
        mark = marks.get(key) or mark_of(parameter)
        if mark and mark not in sharers:
            sharers[mark] = mark.resolve(name, rank, data_parallel)
        entries.append(
            Entry(
                parameter,
                name,
                full_shape(parameter),
                own_dtypes.get(key, dtype)
                if dtype and parameter.is_floating_point()
                else parameter.dtype,
                sharers[mark] if mark else data_parallel,
                aliases=tuple(aliases),
                is_local=mark is not None,
                group_index=group_indices.get(key),
                unit=units.get(key),
            )
        )
    return entries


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
