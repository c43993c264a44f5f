"""What a rank holds throughout training, from the engine's own plan and declarations."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from zerocore.config import Config
from zerocore.memory.breakdown import Breakdown
from zerocore.optim.building import OptimizerFactory, choose_optimizer
from zerocore.parallel.mesh import Mesh
from zerocore.zero.build import ModelPlan
from zerocore.zero.describe import describe_parameters
from zerocore.zero.plan import plan_buckets
from zerocore.zero.store import Tier


@dataclass(frozen=True)
class ModelState:
    """The first rank's share. Buckets are cut evenly, so the others hold as much."""

    mesh: Mesh
    planned: ModelPlan
    device: Breakdown
    host: Breakdown
    on_gpu: bool
    optimizer: torch.optim.Optimizer  # Of the config's kind, on a sample.


def plan_model_state(
    model: nn.Module, config: Config, ranks: int, on_gpu: bool, shares_memory: bool
) -> ModelState:
    """Lay the model out as `initialize` would, with all its trainable parameters trained."""
    mesh, groups = Mesh.data_parallel(ranks), [{"params": list(model.parameters())}]
    infos = describe_parameters(model, groups, mesh, config)
    optimizer, states = _try_optimizer(config)
    factory = OptimizerFactory(optimizer, config)
    factory.check_optimizer()
    plans = plan_buckets(infos, config, not on_gpu, shares_memory and ranks > 1)
    planned = ModelPlan(infos, {plan: factory.declare_buffers(plan, states) for plan in plans})

    sizes: dict[Tier, Counter[str]] = {tier: Counter() for tier in Tier}
    unbucketed = sum(info.numel * info.flat_dtype.itemsize for info in planned.unbucketed())
    sizes[Tier.DEVICE]["weights"] = unbucketed + sum(each.nbytes for each in model.buffers())
    for buffer in (each for buffers in planned.buckets.values() for each in buffers.values()):
        sizes[buffer.tier][buffer.category] += buffer.nbytes
    device, host = Breakdown(**sizes[Tier.DEVICE]), Breakdown(**sizes[Tier.HOST])
    return ModelState(mesh, planned, device, host, on_gpu, optimizer)


def _try_optimizer(config: Config) -> tuple[torch.optim.Optimizer, int]:
    """The config's optimizer, or else Adam, and how many states it keeps for each element."""
    sample = nn.Linear(64, 64, bias=False, device="meta").to_empty(device="cpu")
    sample.weight.grad = torch.ones_like(nn.init.ones_(sample.weight))
    optimizer = choose_optimizer(None, sample, None, config) or torch.optim.Adam([sample.weight])
    optimizer.param_groups[0]["bias_correction"] = True  # Only the fused step can do without.
    optimizer.step()
    state = optimizer.state[sample.weight].values()
    return optimizer, sum(torch.is_tensor(v) and v.shape == sample.weight.shape for v in state)
