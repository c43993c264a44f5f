"""What a rank holds throughout training, from the engine's own registry and bucket plans."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from zerocore.config import Config
from zerocore.memory.breakdown import Breakdown
from zerocore.optim.building import choose_optimizer
from zerocore.zero.plan import BucketPlan, plan_buckets, weight_dtype
from zerocore.zero.registry import Entry, build_registry

_ADAM_STATES = 2


@dataclass(frozen=True)
class ModelState:
    """The first rank's share. Buckets are cut evenly, so the others hold as much."""

    entries: list[Entry]
    buckets: list[BucketPlan]
    device: Breakdown
    host: Breakdown
    on_gpu: bool


def plan_model_state(model: nn.Module, config: Config, ranks: int, on_gpu: bool) -> ModelState:
    """Lay the model out as `initialize` would, with all its trainable parameters trained."""
    groups = [{"params": list(model.parameters())}]
    entries = build_registry(model, groups, 0, tuple(range(ranks)), weight_dtype(config))
    buckets = plan_buckets(entries, config, on_host=not on_gpu)
    sizes: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}  # By "is on the host".

    bucketed = {entry for bucket in buckets for entry in bucket.entries}
    loose = (e.numel * e.flat_dtype.itemsize for e in entries if e not in bucketed)
    sizes[False]["weights"] = sum(loose) + sum(buffer.nbytes for buffer in model.buffers())
    states = _states_per_element(config, ranks)
    for bucket in buckets:
        offload, width, wide = bucket.offload, bucket.dtype.itemsize, bucket.master_dtype.itemsize
        sizes[offload.weights]["weights"] += len(bucket.sharding.kept(bucket.numel, 0)) * width
        if not bucket.is_trained:
            continue
        owned = owned_numel(bucket)
        sizes[offload.gradient]["gradients"] += owned * gradient_width(bucket, config)
        has_mirror, is_narrow = offload.state != offload.weights, width < wide
        if zenflow := config.zero_optimization.zenflow:
            has_mirror, copies = True, 1 + zenflow.overlap_step
            selected = int(owned * zenflow.topk_ratio) * wide
            sizes[False]["optimizer"] += selected
            sizes[zenflow.offload]["optimizer"] += selected * states
            sizes[True]["gradients"] += owned * wide * copies  # The sums of one or two windows.
            sizes[True]["buffers"] += owned * wide * zenflow.overlap_step
        sizes[offload.state]["optimizer"] += owned * wide * (states + (is_narrow or has_mirror))
        if has_mirror and is_narrow:
            sizes[offload.state]["buffers"] += owned * width
    return ModelState(entries, buckets, Breakdown(**sizes[False]), Breakdown(**sizes[True]), on_gpu)


def owned_numel(bucket: BucketPlan) -> int:
    """How many of the bucket's elements a rank updates."""
    return len(bucket.sharding.owned(bucket.numel, 0))


def gradient_width(bucket: BucketPlan, config: Config) -> int:
    """The bytes of each element in which the bucket's gradients add up."""
    name = config.data_types.grad_accum_dtype
    return (getattr(torch, name) if name else bucket.master_dtype).itemsize


def _states_per_element(config: Config, ranks: int) -> int:
    """Take one step with the config's optimizer, and see how much it keeps."""
    sample = nn.Linear(64, 64, bias=False, device="meta").to_empty(device="cpu")
    sample.weight.grad = torch.ones_like(nn.init.ones_(sample.weight))
    optimizer = choose_optimizer(None, sample, None, config, ranks)
    if optimizer is None:
        return _ADAM_STATES
    optimizer.param_groups[0]["bias_correction"] = True  # Only the fused step can do without.
    optimizer.step()
    state = optimizer.state[sample.weight].values()
    return sum(torch.is_tensor(value) and value.shape == sample.weight.shape for value in state)
