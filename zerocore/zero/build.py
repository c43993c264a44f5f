"""From a model and its optimizer to buckets: first a plan, which may be refused, then the move."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from zerocore.comm.collectives import Collectives
from zerocore.comm.control import Control
from zerocore.comm.world import Ranks
from zerocore.zero import adoption
from zerocore.zero.agreement import check_same_model
from zerocore.zero.bucket import Bucket, BucketKey
from zerocore.zero.describe import describe_parameters
from zerocore.zero.disk.agreement import check_disk_space
from zerocore.zero.offload import check_host_memory
from zerocore.zero.params import ParamInfo, lookup, lookup_trained
from zerocore.zero.plan import (
    BucketPlan,
    declare_buffers,
    host_bytes,
    named_dtype,
    plan_buckets,
    reduce_dtype,
)
from zerocore.zero.store import GRAD, Buffer, Tier

if TYPE_CHECKING:
    from zerocore.zero.model import ShardedModel


@dataclass(frozen=True)
class ModelPlan:
    """The parameters, and their buckets with the buffers of each."""

    infos: list[ParamInfo]
    buckets: dict[BucketPlan, dict[str, Buffer]]

    def unbucketed(self) -> Iterator[ParamInfo]:
        """The parameters that stay as they are."""
        bucketed = {info for plan in self.buckets for info in plan.infos}
        return (info for info in self.infos if info not in bucketed)

    def subgroups(self, rank: int) -> set[Ranks]:
        """Every set of ranks that `rank` will have a collective with."""
        wanted = {placement.ranks for placement in {info.placement for info in self.infos}}
        for sharding in {plan.sharding for plan in self.buckets}:
            wanted |= {sharding.unshard_ranks(rank), sharding.replica_ranks(rank)}
            wanted |= {sharding.state_ranks(rank), sharding.ranks_across_groups(rank)}
        return wanted

    def current_owners(self) -> list["ShardedModel"]:
        """The models that must give up some of these parameters."""
        unbucketed = set(self.unbucketed())
        owners: dict[ShardedModel, None] = {}
        for info in self.infos:
            old = lookup(info.parameter)
            if old and old.bucket.model and (info not in unbucketed or old.bucket.plan.stage == 3):
                owners[old.bucket.model] = None
        return list(owners)


def plan_model(
    model: "ShardedModel",
    control: Control,
    has_state: Collection[int] = (),
    left_alone: Collection[int] = (),
) -> ModelPlan:
    """Whatever can be refused is refused here, on all ranks, before anything is taken apart."""
    config, factory = model.config, model.optimizer_factory
    infos = control.run(partial(_describe, model, has_state, left_alone))
    check_same_model(control, infos, model.param_groups)
    plans = plan_buckets(infos, config, model.device.type == "cpu", model.shares_memory)
    declare = factory.declare_buffers if factory else partial(declare_buffers, config=config)
    planned = ModelPlan(infos, {plan: declare(plan) for plan in plans})

    zero = config.zero_optimization
    if {zero.offload_optimizer.device, zero.offload_param.device} != {"none"}:
        stores = (bucket.store for owner in planned.current_owners() for bucket in owner.buckets)
        in_use = (buffer for store in stores for buffer, _ in store.allocated())
        reusable = sum(buffer.nbytes for buffer in in_use if buffer.tier is Tier.HOST)
        lasting = sum(map(host_bytes, planned.buckets.values()))
        check_host_memory(control, lasting + _arrival_bytes(model, planned), reusable)
    if model.uses_disk:
        needed = (buffer for buffers in planned.buckets.values() for buffer in buffers.values())
        old = {each.bucket for each in map(lookup, (i.parameter for i in infos)) if each}
        freed = (buffer for bucket in old for buffer, _ in bucket.store.allocated())
        check_disk_space(control, needed, freed)
    return planned


def fill_buckets(
    planned: ModelPlan, collectives: Collectives, before: Sequence[ParamInfo]
) -> list[Bucket]:
    """Move the parameters. `before` were in buckets; those that the plan has in none get a copy."""
    read = adoption.reader_in_step_with(collectives.order)
    bucketed = {id(info.parameter) for plan in planned.buckets for info in plan.infos}
    for parameter in (info.parameter for info in before if id(info.parameter) not in bucketed):
        adoption.make_ordinary(parameter, read(parameter).clone())

    buckets: list[Bucket] = []
    serial, counts = collectives.order.next_serial(), Counter[Ranks]()
    for plan, buffers in planned.buckets.items():
        ranks = plan.sharding.ranks
        key = BucketKey(serial, hash(ranks), counts[ranks])
        counts[ranks] += 1
        buckets.append(Bucket(plan, buffers, collectives, key, position=len(buckets)))
        adoption.fill(buckets[-1], read)
    for info in planned.unbucketed():
        adoption.adopt_unbucketed(info, collectives.subgroup(info.placement.ranks), read)
    return buckets


def _arrival_bytes(model: "ShardedModel", planned: ModelPlan) -> int:
    """What gradients land in on the host, if not in their shards; see Note [Downloads]."""
    config, total = model.config, 0
    repeats = model.stage >= 2 and (config.gradient_accumulation_steps or 1) > 1
    for plan, buffers in planned.buckets.items():
        if plan.is_trained and (shard := buffers[GRAD]).tier is Tier.HOST:
            is_cpu = model.device.type == "cpu"  # Such a rank adds up the parts first.
            dtype = shard.dtype if is_cpu else reduce_dtype(plan, model.mesh, config)
            total += shard.numel * dtype.itemsize * (repeats or dtype != shard.dtype)
    return total


def _describe(
    model: "ShardedModel", has_state: Collection[int], left_alone: Collection[int]
) -> list[ParamInfo]:
    config, groups, has_state = model.config, model.param_groups, set(has_state)
    for parameter in (each for group in groups for each in group["params"]):
        old = lookup_trained(parameter)
        if old and old.has_state and old.bucket.model and model.shares_optimizer(old.bucket.model):
            has_state.add(id(parameter))
    if model.optimizer_factory is not None:
        model.optimizer_factory.check()
    adoption.move_buffers(model.module, model.device, named_dtype(config.data_types.buffer_dtype))
    infos = describe_parameters(model.module, groups, model.mesh, config, has_state, left_alone)
    adoption.check_adoptable(infos)
    if model.optimizer_factory is not None:
        model.optimizer_factory.check_placements(infos)
    return infos
