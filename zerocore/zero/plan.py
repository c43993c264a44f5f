"""Deciding which parameters share a bucket, and how each bucket is cut. Nothing is allocated."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from zerocore.config import Config
from zerocore.errors import ConfigError
from zerocore.zero.layout import Sharding, lay_out
from zerocore.zero.registry import Entry

# Past these lengths a bucket only costs memory and delays the first reduction. Shorter ones
# make the ranks wait for each other more often.
_HOST_BUCKET_LIMIT = 2**23
_DEVICE_BUCKET_LIMIT = 2**26


@dataclass(frozen=True)
class Offload:
    """Which of a bucket's buffers live on the host."""

    state: bool = False  # The master copy and the optimizer's state.
    gradient: bool = False
    weights: bool = False  # The kept range.
    pin_state: bool = False
    pin_weights: bool = False
    overlap: bool = False  # ZenFlow's worker has a master copy and a gradient sum of its own.


@dataclass(frozen=True)
class BucketPlan:
    """Parameters of one dtype and placement, all trained or all not, in one flat buffer."""

    entries: tuple[Entry, ...]
    spans: tuple[range, ...]
    numel: int
    sharding: Sharding
    offload: Offload = Offload()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self.entries[0].flat_dtype

    @property
    def is_trained(self) -> bool:
        """Whether the bucket has gradients."""
        return self.entries[0].is_trained

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype of the master copy and of the optimizer's state."""
        return torch.promote_types(self.dtype, torch.float32)


def weight_dtype(config: Config) -> torch.dtype | None:
    """What floating-point parameters become, or None if each keeps its dtype."""
    if config.fp16.enabled:
        return torch.float16
    return torch.bfloat16 if config.bf16.enabled else None


def plan_buckets(entries: Sequence[Entry], config: Config, on_host: bool) -> list[BucketPlan]:
    """The buckets, in the order of their first parameters, for a CPU device if `on_host`.

    Below stage 3 an untrained parameter is in none, and stays as it is.
    """
    zero = config.zero_optimization
    limit = min(
        zero.reduce_bucket_size,
        zero.allgather_bucket_size,
        _HOST_BUCKET_LIMIT if on_host else _DEVICE_BUCKET_LIMIT,
    )
    persistent = _persistent_entries(entries, config)

    alike: dict[tuple[Sharding, Hashable], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.is_trained or zero.stage == 3:
            sharding = _sharding_of(entry, config, entry in persistent)
            unit = entry.unit if sharding.releases else None
            alike[sharding, (entry.flat_dtype, entry.is_trained, entry.is_local, unit)].append(
                entry
            )

    plans = [
        BucketPlan(
            tuple(members[i] for i in layout.members),
            layout.spans,
            layout.numel,
            sharding,
            _offload_of(sharding, config),
        )
        for (sharding, _), members in alike.items()
        for layout in lay_out([entry.numel for entry in members], limit, sharding.state_shards)
    ]
    order = {entry: index for index, entry in enumerate(entries)}
    return sorted(plans, key=lambda plan: order[plan.entries[0]])


def _persistent_entries(entries: Sequence[Entry], config: Config) -> set[Entry]:
    """Parameters so small that gathering them would cost more than keeping them whole."""
    zero = config.zero_optimization
    persistent = set()
    # A budget for each placement, so that ranks agree whatever their local parameters are.
    spent: dict[Hashable, int] = defaultdict(int)
    for entry in entries:
        placement = (entry.ranks, entry.is_local)
        small = entry.numel <= zero.stage3_param_persistence_threshold
        if small and spent[placement] + entry.numel <= zero.stage3_model_persistence_threshold:
            spent[placement] += entry.numel
            persistent.add(entry)
    return persistent


def _offload_of(sharding: Sharding, config: Config) -> Offload:
    zero = config.zero_optimization
    state = zero.offload_optimizer.device == "cpu"
    return Offload(
        state,
        gradient=state
        and zero.zenflow is None,  # ZenFlow sends only part of it, after the verdict.
        weights=zero.offload_param.device == "cpu" and sharding.releases,
        pin_state=zero.offload_optimizer.pin_memory,
        pin_weights=zero.offload_param.pin_memory,
        overlap=zero.zenflow is not None and zero.zenflow.overlap_step,
    )


def _sharding_of(entry: Entry, config: Config, persistent: bool) -> Sharding:
    zero = config.zero_optimization
    size = len(entry.ranks)
    is_private = entry.is_local and size == 1 and zero.offload_param.device == "none"
    if zero.stage < 3 or persistent or is_private or entry.unit is None:
        return Sharding(entry.ranks, 1, size if zero.stage else 1)
    partition = zero.zero_hpz_partition_size
    if partition <= 1 or entry.is_local:
        return Sharding(entry.ranks, size, size, releases=True)
    if size % partition and partition < size:
        raise ConfigError(
            f"zero_optimization.zero_hpz_partition_size is {partition}, which does not divide "
            f"the {size} data-parallel ranks. Use a divisor, such as the number of GPUs in a node."
        )
    return Sharding(entry.ranks, min(partition, size), size, releases=True)
