"""The process groups of sequence and tensor parallelism, in the form of a Megatron-style `mpu`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zerocore.config import Config
from zerocore.errors import ConfigError


@dataclass(frozen=True)
class Grid:
    """Ranks by batch, then sequence, then tensor, so that those of one layer are adjacent."""

    batch: dist.ProcessGroup
    sequence: dist.ProcessGroup
    tensor: dist.ProcessGroup
    shard: dist.ProcessGroup  # Batch and sequence together.
    #: What `initialize` does to the model that it gets with this mpu.
    prepare: Callable[[nn.Module], None] | None = None

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.batch

    def get_sequence_parallel_group(self) -> dist.ProcessGroup:
        return self.sequence

    def get_sequence_data_parallel_group(self) -> dist.ProcessGroup:
        return self.shard

    def get_tensor_model_parallel_group(self) -> dist.ProcessGroup:
        return self.tensor

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.tensor

    def __getattr__(self, name: str) -> Callable[[], int]:
        """Each group's `get_..._rank` and `get_..._world_size`."""
        for ending, answer in (("_rank", dist.get_rank), ("_world_size", dist.get_world_size)):
            if getter := vars(Grid).get(name.removesuffix(ending) + "_group"):
                return functools.partial(answer, getter(self))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def make_grid(sequence: int = 1, tensor: int = 1) -> Grid:
    """The job's grid with these sizes. The first call for them is collective."""
    check_sizes(dist.get_world_size(), sequence, tensor)
    return _make_grid(dist.group.WORLD, sequence, tensor)


def check_sizes(ranks: int, sequence: int, tensor: int) -> None:
    """Raise unless the ranks can be arranged with these sizes."""
    if min(sequence, tensor) < 1 or ranks % (sequence * tensor):
        sizes = {"sequence": sequence, "tensor": tensor}
        given = " times ".join(f"a {k}-parallel size of {n}" for k, n in sizes.items() if n != 1)
        raise ConfigError(f"The job's {ranks} rank(s) cannot be divided by {given}. Use a divisor.")


def choose_mpu(mpu: Any, mesh_param: Any, config: Config, tensor: int) -> Any:
    """The script's mpu, or else the grid that its other arguments and its config ask for."""
    sequence = config.sequence_parallel_size
    if mesh_param is not None:
        sequence = _read_mesh_param(mesh_param, sequence, tensor)
    if mpu is None:
        return make_grid(sequence, tensor) if sequence * tensor > 1 else None
    for kind, size in (("sequence", sequence), ("tensor_model", tensor)):
        getter = getattr(mpu, f"get_{kind}_parallel_group", None)
        if size > 1 and (found := dist.get_world_size(getter()) if getter else 1) != size:
            order = (
                ", or call tp_model_init before register_with_transformers"
                if isinstance(mpu, Grid) and kind != "sequence"
                else ""
            )
            raise ConfigError(
                f"A {kind.removesuffix('_model')}-parallel size of {size} is asked for, but "
                f"mpu.get_{kind}_parallel_group() has {found} rank(s). Make them equal{order}."
            )
    return mpu


def _read_mesh_param(mesh_param: Any, configured: int, tensor: int) -> int:
    ranks = dist.get_world_size() // tensor
    match mesh_param:
        case (int(batch), int(sequence)) if batch * sequence == ranks:
            if configured in (1, sequence):
                return sequence
            raise ConfigError(
                f"mesh_param has a sequence-parallel size of {sequence}, and the config of "
                f"{configured}. Give only one."
            )
    raise ConfigError(
        f"mesh_param is {mesh_param!r}. Pass (data-parallel size, sequence-parallel size), whose "
        f"product is {ranks}."
    )


@functools.cache
def _make_grid(world: dist.ProcessGroup, sequence: int, tensor: int) -> Grid:
    ranks = torch.arange(world.size(), device="cpu").view(-1, sequence, tensor)

    def along(*dimensions: int) -> dist.ProcessGroup:
        last = tuple(range(-len(dimensions), 0))
        rows = ranks.movedim(dimensions, last).flatten(last[0]).flatten(0, -2).tolist()
        return world if len(rows) == 1 else _own_group(world, tuple(map(tuple, rows)))

    return Grid(along(0), along(1), along(2), along(0, 1))


@functools.cache
def _own_group(world: dist.ProcessGroup, rows: tuple[tuple[int, ...], ...]) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration(list(map(list, rows)))[0]
