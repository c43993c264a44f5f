"""The dimensions of the job. This is the only reader of a Megatron-style `mpu`, hpZ and MiCS."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch.distributed as dist

from zerocore.comm.communicators import get_communicators
from zerocore.comm.control import Control
from zerocore.comm.order import Order
from zerocore.comm.world import Ranks, ranks_of
from zerocore.config import Config
from zerocore.errors import ConfigError, ZerocoreError

_SHARD_GROUP = ("get_sequence_data_parallel_group", "get_data_parallel_group")
_MODEL_GROUP = (
    "get_model_parallel_group",
    "get_tensor_model_parallel_group",
    "get_slice_parallel_group",
)

Dimension = Literal["batch", "shard", "sequence", "model", "tensor"]
_GROUP_GETTERS: dict[Dimension, tuple[str, ...]] = {
    "batch": ("get_data_parallel_group",),
    "shard": _SHARD_GROUP,
    "sequence": ("get_sequence_parallel_group",),
    "model": _MODEL_GROUP,
    "tensor": ("get_tensor_model_parallel_group", *_MODEL_GROUP),
}


@dataclass(frozen=True)
class Mesh:
    """The ranks that lie with this one along each dimension, itself included."""

    rank: int
    shard: Ranks  # Hold the same part of the model, and sum its gradients: `batch` x sequence.
    batch: Ranks  # Get different samples.
    model: Ranks  # Hold the other parts of the model, by tensor or pipeline parallelism.
    tensor_parallel_size: int = 1  # How many of `model` hold each unsplit parameter.
    splits_layers: bool = False  # Whether the engine knows how `model` cuts each parameter.

    @classmethod
    def data_parallel(cls, size: int, rank: int = 0) -> "Mesh":
        """A job whose ranks all hold the whole model."""
        return cls(rank, tuple(range(size)), tuple(range(size)), (rank,))

    @classmethod
    def from_mpu(cls, mpu: Any = None, splits_layers: bool = False) -> "Mesh":
        """This job's mesh. Collective over the whole job."""
        communicators, world = get_communicators(), world_control("initialize")
        rank = world.rank
        shard, sequence, model, tensor_size = world.run(lambda: _read_groups(mpu, rank))
        # Ranks at the same place in their sequence groups have the same part of different samples.
        places = world.all_gather_object(sequence.index(rank))
        batch = tuple(peer for peer in shard if places[peer] == places[rank])
        communicators.make_orders([shard, model])
        return cls(rank, shard, batch, model, tensor_size, splits_layers)

    @property
    def sequence_parallel_size(self) -> int:
        """How many ranks hold parts of one sample."""
        return len(self.shard) // len(self.batch)

    @cached_property
    def order(self) -> Order:
        """The order of the engine's collectives, which all lie within `shard`."""
        return get_communicators().order(self.shard)

    def control(self, call: str, error: type[ZerocoreError] | None = None) -> Control:
        """For a call that all ranks of the model make: `shard` x `model`."""
        return Control(call, self._dimensions, error)

    def optimizer_shards(self, config: Config) -> int:
        """Into how many parts ZeRO cuts the state. With MiCS the other ranks replicate them."""
        zero = config.zero_optimization
        size = zero.mics_shard_size if zero.stage else 0
        return _group_size("mics_shard_size", size, len(self.shard), "data-parallel ranks")

    def param_shards(self, config: Config) -> int:
        """Into how many parts stage 3 cuts the weights. With hpZ that is fewer still."""
        zero, most = config.zero_optimization, self.optimizer_shards(config)
        size = zero.zero_hpz_partition_size
        ranks = "data-parallel ranks" if most == len(self.shard) else "ranks of mics_shard_size"
        is_on = zero.stage == 3 and size > 1
        return _group_size("zero_hpz_partition_size", size * is_on, most, ranks)

    @cached_property
    def _dimensions(self) -> list[Order]:
        return [self.order] + [get_communicators().order(self.model)] * (len(self.model) > 1)


def world_control(call: str) -> Control:
    """For a call that every rank of the job makes."""
    return Control(call, [get_communicators().world])


def shard_ranks(mpu: Any) -> Ranks:
    """The ranks across which ZeRO shards."""
    if mpu is None:
        return ranks_of(None)
    if (ranks := _ranks_from(mpu, *_SHARD_GROUP)) is None:
        raise ConfigError("mpu has no get_data_parallel_group(). Add it, or pass no mpu.")
    return ranks


def count_batch_ranks(mpu: Any) -> int:
    """The length of `Mesh.batch`, where sequence groups are even. It sends no message."""
    shard, sequence, *_ = _read_groups(mpu, dist.get_rank())
    return len(shard) // len(sequence)


def script_group(mpu: Any, dimension: Dimension) -> Any:
    """The script's process group along a dimension, or None if it has none."""
    if mpu is None and dimension in ("batch", "shard"):
        return dist.group.WORLD
    return _ask(mpu, *_GROUP_GETTERS[dimension])


def tensor_parallel_rank(mpu: Any) -> int:
    """This rank's place among those that split a layer."""
    return _ask(mpu, "get_tensor_model_parallel_rank", "get_model_parallel_rank") or 0


def _group_size(key: str, size: int, most: int, ranks: str) -> int:
    if not 0 < size < most:
        return most
    if most % size:
        raise ConfigError(
            f"zero_optimization.{key} is {size}, which does not divide the {most} {ranks}. Use a "
            "divisor, such as the number of GPUs in a node."
        )
    return size


def _read_groups(mpu: Any, rank: int) -> tuple[Ranks, Ranks, Ranks, int]:
    """The shard, sequence and model ranks, and the tensor-parallel size."""
    shard, sequence = shard_ranks(mpu), (rank,)
    if hasattr(mpu, _SHARD_GROUP[0]):
        sequence = _sequence_ranks(mpu, shard, rank)  # type: ignore[assignment]
    model = _ranks_from(mpu, *_MODEL_GROUP) or (rank,)
    if model == sequence:  # Ulysses' mpu gives its sequence group under both names.
        return shard, sequence, (rank,), 1
    if both := sorted(set(model) & set(shard) - {rank}):
        raise ConfigError(
            f"mpu puts rank {both[0]} in both the data-parallel and the model-parallel group of "
            f"rank {rank}. These groups must have no other rank in common."
        )
    return shard, sequence, model, _ask(mpu, "get_tensor_model_parallel_world_size") or len(model)


def _sequence_ranks(mpu: Any, shard: Ranks, rank: int) -> Ranks:
    sequence = _ranks_from(mpu, "get_sequence_parallel_group")
    if sequence is None and _ranks_from(mpu, "get_data_parallel_group") == shard:
        return (rank,)
    if sequence is None or not set(sequence) <= set(shard):
        raise ConfigError(
            "mpu has get_sequence_data_parallel_group(), so it needs get_sequence_parallel_group() "
            "too, with those of the same ranks that hold parts of this rank's samples."
        )
    return sequence


def _ranks_from(mpu: Any, *getters: str) -> Ranks | None:
    return ranks_of(_ask(mpu, *getters)) if any(hasattr(mpu, name) for name in getters) else None


def _ask(mpu: Any, *getters: str) -> Any:
    """The answer of the first of `getters` that the mpu has, or None."""
    return next((getattr(mpu, name)() for name in getters if hasattr(mpu, name)), None)
