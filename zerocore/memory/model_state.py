"""What a rank holds throughout training, from the engine's own plan and declarations."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from zerocore.config import Config
from zerocore.memory.breakdown import Breakdown
from zerocore.memory.optimizers import Trial
from zerocore.memory.parallel import first_mesh
from zerocore.optim.building import OptimizerFactory, choose_optimizer
from zerocore.optim.muon import Muon
from zerocore.parallel.mesh import Mesh
from zerocore.zero.build import ModelPlan
from zerocore.zero.describe import describe_parameters
from zerocore.zero.disk.file import MOST_UNWRITTEN
from zerocore.zero.disk.tiles import tile_numel, tiles_ahead
from zerocore.zero.grads.policy import MOST_DOWNLOADS
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import disk_bytes, plan_buckets
from zerocore.zero.stage3.sharded_param import full_shape
from zerocore.zero.store import GRAD, PARAM, Tier


@dataclass(frozen=True)
class ModelState:
    """The first rank's share. Buckets are cut evenly, so the others hold as much."""

    mesh: Mesh
    planned: ModelPlan
    device: Breakdown
    host: Breakdown
    disk: Breakdown
    optimizer_tier: Tier
    on_gpu: bool
    optimizer: torch.optim.Optimizer  # Of the config's kind, on a sample.
    update_bytes: int = 0  # On the optimizer's tier, during its step.


def plan_model_state(
    model: nn.Module, config: Config, trial: Trial, ranks: int, on_gpu: bool, shares_memory: bool
) -> ModelState:
    """Lay the model out as `initialize` would, with all its trainable parameters trained."""
    mesh, groups = first_mesh(ranks, config), [{"params": list(model.parameters())}]
    infos = describe_parameters(model, groups, mesh, config)
    optimizer, factory = trial.optimizer, OptimizerFactory(trial.optimizer, config)
    states = 0 if factory.needs_whole_parameters else round(trial.bytes_per_element / 4)
    factory.check_optimizer()
    plans = plan_buckets(infos, config, not on_gpu, shares_memory and len(mesh.shard) > 1)
    planned = ModelPlan(infos, {plan: factory.declare_buffers(plan, states) for plan in plans})

    sizes: dict[Tier, Counter[str]] = {tier: Counter() for tier in Tier}
    unbucketed = sum(info.numel * info.flat_dtype.itemsize for info in planned.unbucketed())
    sizes[Tier.DEVICE]["weights"] = unbucketed + sum(each.nbytes for each in model.buffers())
    for buffer in (each for buffers in planned.buckets.values() for each in buffers.values()):
        sizes[buffer.tier][buffer.category] += buffer.nbytes
    more = update = 0
    shards = len(mesh.shard) if config.zero_optimization.stage else 1
    if factory.needs_whole_parameters:
        more, update = _state_of_owner(trial, infos, shards)
    elif isinstance(optimizer, Muon):
        more = _second_moments(model, config, shards)
    sizes[factory.tier]["optimizer"] += more
    sizes[Tier.HOST]["buffers"] += _in_transit(planned, config, on_gpu)
    device, host, disk = (Breakdown(**sizes[tier]) for tier in Tier)
    return ModelState(mesh, planned, device, host, disk, factory.tier, on_gpu, optimizer, update)


def _in_transit(planned: ModelPlan, config: Config, on_gpu: bool) -> int:
    """The most host memory that bytes on their way to or from the disk take."""
    shard = gradient = per_element = total = 0
    for buffers in planned.buckets.values():
        total += disk_bytes(buffers)
        if buffers[PARAM].tier is Tier.DISK:
            shard = max(shard, buffers[PARAM].nbytes)
        if GRAD in buffers and buffers[GRAD].tier is Tier.DISK:
            gradient = max(gradient, buffers[GRAD].nbytes)
            per_element = max(per_element, sum(each.dtype.itemsize for each in buffers.values()))
    # A shard is read beside the next, and each download beside the sum that it is added to.
    in_pass = 2 * shard + (2 * (MOST_DOWNLOADS + 1) if on_gpu else 1) * gradient
    in_update = (tiles_ahead(config) + 1) * tile_numel(config, not on_gpu) * per_element
    return min(total, max(in_pass, in_update) + max(MOST_UNWRITTEN, gradient))


def _state_of_owner(trial: Trial, infos: list[ParamInfo], shards: int) -> tuple[int, int]:
    """The bytes that the busiest rank keeps, and that it gathers for a step on whole parameters."""
    sizes = [info.numel for info in infos if info.is_trained]
    owned = max(sum(sizes) // shards, max(sizes, default=0))
    return int(owned * trial.bytes_per_element), 8 * owned * (shards > 1)


def _second_moments(model: nn.Module, config: Config, shards: int) -> int:
    """The bytes that Muon keeps beyond one state, for the parameters that it leaves to Adam."""
    muon = choose_optimizer(None, model, None, config)
    groups = (group for group in (muon.param_groups if muon else ()) if not group["use_muon"])
    trained = (each for group in groups for each in group["params"] if each.requires_grad)
    return 4 * sum(full_shape(each).numel() for each in trained) // shards
