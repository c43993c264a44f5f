"""Searching for the cheapest config that fits, and for the largest micro-batch."""

import bisect
import copy
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from zerocore.config import BatchSizes, Config
from zerocore.config.loading import review_config
from zerocore.memory.breakdown import show_size
from zerocore.memory.job import Job, Peak
from zerocore.optim.adam import can_quantize_state
from zerocore.recompute.blocks import candidate_blocks
from zerocore.recompute.tiling import find_mlps

_LARGEST_MICRO_BATCH = 2**24
_MOST_REMEDIES = 4
# A ranking by the usual loss of speed, not a measurement.
_STAGE_COSTS = (0, 0.5, 1, 3)
# By the devices of `_OFFLOAD_KEYS`. The disk is so slow that it comes after all else.
_OFFLOAD_COSTS = {
    ("none", "none"): 0,
    ("cpu", "none"): 8,
    ("cpu", "cpu"): 16,
    ("nvme", "none"): 1000,
    ("nvme", "cpu"): 1008,
    ("nvme", "nvme"): 2000,
}
_TILING_COST, _TILE_SIZE = 3.5, 2048
_CHECKPOINTING_COST = 4
_8_BIT_STATE_COST = 5  # It costs no speed, but alone among these it changes the results.
_COST_OF_HALVING_THE_MICRO_BATCH = 1.5
_OFFLOAD_KEYS = ("offload_optimizer", "offload_param")
_FIRST_STAGES = (1, 3)
_DEVICES = ("none", "cpu", "nvme")
_USUAL_NVME_PATH = "/local_nvme"


@dataclass(frozen=True)
class Limits:
    """The bytes that a job may fill."""

    device: int
    host: int | None

    def admit(self, peak: Peak) -> bool:
        return peak.device.total <= self.device and peak.host.total <= (self.host or math.inf)


@dataclass(frozen=True)
class Remedy:
    """Changes that make the job fit, and keep its global batch."""

    changes: dict[str, Any]  # New values by dotted key.
    config: dict[str, Any]  # The user's config with those changes.
    peak: Peak


class _Candidate(NamedTuple):
    costs: tuple[float, ...]  # Of each kind of change in `_options`, and of the micro-batch.
    remedy: Remedy


def find_remedies(
    job: Job, given: dict[str, Any], config: Config, batch: BatchSizes, limits: Limits
) -> list[Remedy]:
    """The changes that fit, cheapest first, without any that only adds to another."""
    samples = batch.micro * batch.accumulation_steps
    sizes = [size for size in range(batch.micro, 0, -1) if samples % size == 0]
    found = []
    for costs, changes in _options(job, config):
        changed = review_config(with_changes(given, changes)).config
        # An older switch such as `cpu_offload` contradicts "nvme".
        if changed is None or not limits.admit(job.floor(changed)):
            continue
        for size in sizes:
            peak = job.peak(changed, BatchSizes(batch.total, size, samples // size))
            if limits.admit(peak):
                if size < batch.micro:
                    changes["train_micro_batch_size_per_gpu"] = size
                    changes["gradient_accumulation_steps"] = samples // size
                cost = _COST_OF_HALVING_THE_MICRO_BATCH * math.log2(batch.micro / size)
                remedy = Remedy(changes, with_changes(given, changes), peak)
                found.append(_Candidate((*costs, cost), remedy))
                break

    found.sort(key=lambda candidate: sum(candidate.costs))
    needed = [
        candidate.remedy
        for position, candidate in enumerate(found)
        if not any(all(map(operator.le, c.costs, candidate.costs)) for c in found[:position])
    ]
    return needed[:_MOST_REMEDIES]


def advise_sequence_parallelism(
    job: Job, config: Config, batch: BatchSizes, limits: Limits
) -> str | None:
    """The smallest size that fits, if one sample does not. No config alone can do this."""
    if _sample_tokens(job) <= _TILE_SIZE or not limits.admit(job.floor(config)):
        return None
    one, ranks = batch._replace(micro=1), job.ranks // config.tensor_parallel.autotp_size
    size = config.sequence_parallel_size
    if limits.admit(job.peak(config, one)):
        return None
    while ranks % (size := 2 * size) == 0:
        peak = job.peak(config.model_copy(update={"sequence_parallel_size": size}), one)
        if limits.admit(peak):
            return (
                f"One sample's activations do not fit. With each sequence split over {size} ranks "
                f"they do, at a peak of {show_size(peak.device.total)}: in Trainer, pass "
                f'ParallelismConfig(sp_backend="deepspeed", sp_size={size}).'
            )
    return None


def largest_micro_batch(job: Job, config: Config, batch: BatchSizes, limits: Limits) -> int:
    """The largest that fits with the batch's number of accumulation steps; 0 if none does."""

    def overflows(size: int) -> bool:
        return not limits.admit(job.peak(config, batch._replace(micro=size)))

    if not limits.admit(job.floor(config)):
        return 0
    start, stop = (
        (1, batch.micro) if overflows(batch.micro) else (batch.micro, _LARGEST_MICRO_BATCH)
    )
    return start - 1 + bisect.bisect_left(range(start, stop), True, key=overflows)


def with_changes(given: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config with some dotted keys set."""
    result = copy.deepcopy(given)
    for path, value in changes.items():
        section = result
        *parents, key = path.split(".")
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[key] = value
    return result


def checked(given: dict[str, Any]) -> Config:
    """The typed form of a valid config's variant, without repeating its warnings."""
    config = review_config(given).config
    assert config is not None
    return config


def _options(job: Job, config: Config) -> Iterator[tuple[tuple[float, ...], dict[str, Any]]]:
    """Each stage, offload, checkpointing and state that saves at least what the config does."""
    zero, section = config.zero_optimization, config.activation_checkpointing
    switches: list[dict[str, Any]] = [{}]
    if candidate_blocks(job.model, section):
        on = {} if section.enabled else {"activation_checkpointing.enabled": True}
        everywhere = {"activation_checkpointing.every": 1} if section.every > 1 else {}
        switches += filter(None, [on | everywhere])

    states: list[dict[str, Any]] = [{}]
    if can_quantize_state(job.state(config).optimizer, config):
        states.append({"data_types.optimizer_state_dtype": "int8"})

    tilings: list[dict[str, Any]] = [{}]
    is_long = _sample_tokens(job) > _TILE_SIZE * config.sequence_parallel_size
    if is_long and not config.sequence_tile_size and find_mlps(job.model):
        tilings.append({"sequence_tile_size": _TILE_SIZE})

    path = zero.offload_optimizer.nvme_path or zero.offload_param.nvme_path or _USUAL_NVME_PATH
    settings = itertools.product(range(zero.stage, 4), _OFFLOAD_COSTS, switches, states, tilings)
    for stage, offloads, switch, state, tiling in settings:
        if any(
            d != "none" and stage < first for d, first in zip(offloads, _FIRST_STAGES, strict=True)
        ):
            continue
        if "nvme" in offloads and zero.zenflow is not None:
            continue
        changes: dict[str, Any] = {"zero_optimization.stage": stage} if stage > zero.stage else {}
        for key, device in zip(_OFFLOAD_KEYS, offloads, strict=True):
            offload = getattr(zero, key)
            if _DEVICES.index(device) > _DEVICES.index(offload.device):
                changes[f"zero_optimization.{key}.device"] = device
                if device == "nvme" and not offload.nvme_path:
                    changes[f"zero_optimization.{key}.nvme_path"] = path
        costs = (_STAGE_COSTS[stage], _OFFLOAD_COSTS[offloads], _CHECKPOINTING_COST * bool(switch))
        more = _8_BIT_STATE_COST * bool(state), _TILING_COST * bool(tiling)
        yield (*costs, *more), changes | switch | state | tiling


def _sample_tokens(job: Job) -> int:
    return max((each.shape[0] for each in job.inputs if each.name == "input_ids"), default=0)
