"""Deciding which parameters share a bucket, how it is cut, and which buffers it has. Pure."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from zerocore.config import Config
from zerocore.op_builder.quantized import CODE_DTYPES
from zerocore.op_builder.rounding import BLOCK
from zerocore.parallel.mesh import Mesh
from zerocore.parallel.placement import Placement
from zerocore.zero.layout import Layout, Sharding, lay_out
from zerocore.zero.params import ParamInfo
from zerocore.zero.store import (
    GRAD,
    MASTER,
    PARAM,
    PARAM_COPY,
    REMAINDER,
    TIERS,
    TIES,
    Buffer,
    Category,
    Tier,
    scales_name,
    state_name,
)

# Past these lengths a bucket only costs memory and delays the first reduce-scatter. Shorter ones
# make the ranks wait for each other more often.
_HOST_BUCKET_LIMIT = 2**23
_DEVICE_BUCKET_LIMIT = 2**26
# A smaller model gets this many buckets, since nothing overlaps the first and the last transfer,
# unless they would be so short that a collective's latency counts.
_FEWEST_BUCKETS = 16
_HOST_BUCKET_FLOOR = 2**20
_DEVICE_BUCKET_FLOOR = 2**24
# On GPUs a stage 3 unit is one bucket, since each of many ranks would get little of a smaller one.
_DEVICE_UNIT_LIMIT = 2**29


class Home(NamedTuple):
    """Where a parameter shard is to be; see `Buffer`."""

    tier: Tier
    is_pinned: bool
    folder: str


@dataclass(frozen=True, eq=False)
class BucketPlan:
    """Parameters of one dtype and placement, all trained or all not, in one flat buffer."""

    infos: tuple[ParamInfo, ...]
    spans: tuple[range, ...]
    numel: int
    sharding: Sharding
    stage: int
    is_spared_disk: bool = False  # Whether `max_in_cpu` keeps its parameter shard on the host.

    @classmethod
    def of(
        cls, infos: Sequence[ParamInfo], layout: Layout, sharding: Sharding, stage: int
    ) -> "BucketPlan":
        """The bucket of those of `infos` that `layout` holds."""
        members = tuple(infos[index] for index in layout.members)
        return cls(members, layout.spans, layout.numel, sharding, stage)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self.infos[0].flat_dtype

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype of the master weights and of the optimizer's state, by default."""
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def placement(self) -> Placement:
        return self.infos[0].placement

    @property
    def is_trained(self) -> bool:
        return self.infos[0].is_trained

    @property
    def optimizer_numel(self) -> int:
        """The length of an optimizer shard."""
        return self.numel // self.sharding.optimizer_shards

    @cached_property
    def optimizer_shards(self) -> list[range]:
        """That of each of the ranks which reduce together."""
        ranks = self.sharding.reduce_ranks(self.sharding.ranks[0])
        return [self.sharding.optimizer_shard(self.numel, rank) for rank in ranks]

    @cached_property
    def divisor(self) -> float:
        """Of the sum of those ranks' gradients."""
        return self.placement.divisor * len(self.optimizer_shards) / len(self.sharding.ranks)

    def view(self, unsharded: torch.Tensor, index: int) -> torch.Tensor:
        """One parameter in the unsharded bucket."""
        span = self.spans[index]
        return self.infos[index].unflatten(unsharded[span.start : span.stop])


def named_dtype(name: str | None) -> torch.dtype | None:
    """The dtype that a config key names, if it is set."""
    return getattr(torch, name) if name else None


def weight_dtype(config: Config) -> torch.dtype | None:
    """What floating-point parameters become, or None if each keeps its dtype."""
    if config.fp16.enabled:
        return torch.float16
    return torch.bfloat16 if config.bf16.enabled else None


def moment_dtype(config: Config) -> torch.dtype:
    """In which the fused Adam stores its moments. For int8, see Note [8-bit moments]."""
    default = torch.bfloat16 if config.bf16.bf16_optimizer_states else torch.float32
    return named_dtype(config.data_types.optimizer_state_dtype) or default


def reduce_dtype(plan: BucketPlan, mesh: Mesh, config: Config) -> torch.dtype:
    """The dtype in which a bucket's gradients are sent."""
    if mesh.sequence_parallel_size > 1:
        return named_dtype(config.seq_parallel_communication_data_type) or plan.master_dtype
    return named_dtype(config.communication_data_type) or plan.dtype


def local_sum_dtype(plan: BucketPlan, mesh: Mesh, config: Config) -> torch.dtype:
    """The dtype in which a rank adds up micro-batches before it sends them, at stages 0 and 1."""
    widest = torch.promote_types(plan.dtype, reduce_dtype(plan, mesh, config))
    return named_dtype(config.data_types.grad_accum_dtype) or widest


def plan_buckets(
    infos: Sequence[ParamInfo], config: Config, on_host: bool, shares_memory: bool
) -> list[BucketPlan]:
    """The buckets, in the order of their first parameters, for a CPU device if `on_host`.

    Below stage 3 an untrained parameter is in none, and stays as it is.
    """
    zero = config.zero_optimization
    limit = min(
        zero.reduce_bucket_size,
        zero.allgather_bucket_size,
        _HOST_BUCKET_LIMIT if on_host else _DEVICE_BUCKET_LIMIT,
    )
    unit_limit = min(_DEVICE_UNIT_LIMIT, zero.stage3_max_live_parameters // 2)
    floor = _HOST_BUCKET_FLOOR if on_host else _DEVICE_BUCKET_FLOOR
    if shares_memory:  # There are no transfers to overlap.
        floor = limit
    persistent = _persistent_parameters(infos, config)

    def layouts(members: list[ParamInfo], sharding: Sharding) -> list[Layout]:
        sizes = [info.numel for info in members]
        if sharding.reshards:
            longest = limit if on_host else max(limit, unit_limit)
        else:
            longest = min(limit, max(floor, sum(sizes) // _FEWEST_BUCKETS))
        return lay_out(sizes, longest, sharding.optimizer_shards)

    alike: dict[tuple[Sharding, Hashable], list[ParamInfo]] = defaultdict(list)
    for info in infos:
        if info.is_trained or zero.stage == 3:
            sharding = _sharding_of(info, config, info in persistent)
            unit = info.unit if sharding.reshards else None
            alike[sharding, (info.flat_dtype, info.is_trained, info.placement, unit)].append(info)

    plans = [
        BucketPlan.of(members, layout, sharding, zero.stage)
        for (sharding, _), members in alike.items()
        for layout in layouts(members, sharding)
    ]
    order = {info: index for index, info in enumerate(infos)}
    plans.sort(key=lambda plan: order[plan.infos[0]])
    room = zero.offload_param.max_in_cpu if zero.offload_param.device == "nvme" else 0
    for index, plan in enumerate(plans):
        if plan.sharding.reshards and (numel := plan.numel // plan.sharding.param_shards) <= room:
            plans[index], room = replace(plan, is_spared_disk=True), room - numel
    return plans


def declare_buffers(
    plan: BucketPlan,
    config: Config,
    state_keys: Sequence[str] = (),
    is_fused: bool = False,
    tier: Tier | None = None,
) -> dict[str, Buffer]:
    """A bucket's buffers, for an optimizer that keeps `state_keys` for each element.

    `is_fused` says that it is the fused Adam, which alone can update state of under 32 bits.
    `tier` is the optimizer's, if that is not the config's.
    """
    zero = config.zero_optimization
    section = zero.offload_param
    param_tier = TIERS[section.device] if plan.sharding.reshards else Tier.DEVICE
    param_tier = Tier.HOST if plan.is_spared_disk else param_tier
    param = declare_param(plan, Home(param_tier, section.pin_memory, section.nvme_path or ""))
    if not plan.is_trained:
        return {PARAM: param}

    tier = tier or TIERS[zero.offload_optimizer.device]
    folder = zero.offload_optimizer.nvme_path or ""
    state = Buffer(plan.optimizer_numel, plan.master_dtype, "optimizer", tier, folder=folder)
    copied = state._replace(is_pinned=zero.offload_optimizer.pin_memory)
    # Without a master the weights are updated as they are; see Note [Stochastic rounding].
    drops_master = is_fused and config.bf16.bf16_master_weights_and_grads
    update_dtype = plan.dtype if drops_master and plan.dtype is torch.bfloat16 else state.dtype
    grad_dtype = named_dtype(config.data_types.grad_accum_dtype) or update_dtype
    # On the device the next forward's activations get its memory. Pinning is too slow to repeat.
    grad = copied._replace(dtype=grad_dtype, category="gradients", is_transient=tier is Tier.DEVICE)
    buffers = {PARAM: param, GRAD: grad}
    has_master = plan.dtype != update_dtype
    # A persistent bucket's weights are edited in place, which only a whole master can detect.
    may_split = is_fused and plan.sharding.reshards and tier is param.tier is Tier.DEVICE
    if has_master and may_split and plan.dtype is torch.bfloat16:
        buffers[REMAINDER] = state._replace(dtype=torch.int16)
        buffers[TIES] = state._replace(numel=state.numel // 8, dtype=torch.uint8, block=8)
    elif has_master:
        buffers[MASTER] = state
    if tier not in (param.tier, Tier.DISK):  # See Note [Tiles].
        category: Category = "buffers" if has_master else "optimizer"
        buffers[PARAM_COPY] = copied._replace(dtype=plan.dtype, category=category)
    if is_fused and state.dtype is torch.float32:
        state = state._replace(dtype=moment_dtype(config))
    return buffers | _declare_state(state, state_keys)


def _declare_state(state: Buffer, keys: Sequence[str]) -> dict[str, Buffer]:
    if state.dtype is not torch.int8:
        return {state_name(key): state for key in keys}
    scales = state._replace(numel=state.numel // BLOCK, dtype=torch.uint8, block=BLOCK)
    buffers: dict[str, Buffer] = {}
    for name, dtype in zip(map(state_name, keys), CODE_DTYPES, strict=True):
        buffers |= {name: state._replace(dtype=dtype), scales_name(name): scales}
    return buffers


def declare_param(plan: BucketPlan, home: Home) -> Buffer:
    """The buffer for a bucket's parameter shard."""
    numel = plan.numel // plan.sharding.param_shards
    return Buffer(numel, plan.dtype, "weights", home.tier, home.is_pinned, folder=home.folder)


def host_bytes(buffers: Mapping[str, Buffer]) -> int:
    """How much of a bucket's state is in host memory."""
    return sum(buffer.nbytes for buffer in buffers.values() if buffer.tier is Tier.HOST)


def disk_bytes(buffers: Mapping[str, Buffer]) -> int:
    """How much of it is on the disk."""
    return sum(buffer.nbytes for buffer in buffers.values() if buffer.tier is Tier.DISK)


def _persistent_parameters(infos: Sequence[ParamInfo], config: Config) -> set[ParamInfo]:
    """Those so small that an all-gather would cost more than keeping them unsharded."""
    zero = config.zero_optimization
    persistent = set()
    # A budget for each placement, so that ranks agree whatever their local parameters are.
    spent: dict[Placement, int] = defaultdict(int)
    for info in infos:
        small = info.numel <= zero.stage3_param_persistence_threshold
        if small and spent[info.placement] + info.numel <= zero.stage3_model_persistence_threshold:
            spent[info.placement] += info.numel
            persistent.add(info)
    return persistent


def _sharding_of(info: ParamInfo, config: Config, persistent: bool) -> Sharding:
    zero, placement = config.zero_optimization, info.placement
    size = len(placement.ranks) // placement.groups
    is_private = placement.is_local and size == 1 and zero.offload_param.device == "none"
    if zero.stage < 3 or persistent or is_private or info.unit is None:
        return Sharding(placement.ranks, 1, size if zero.stage else 1)
    return Sharding(placement.ranks, placement.param_shards, size, reshards=True)
