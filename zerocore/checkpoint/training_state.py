"""The engine's state beside its tensors: counters, generators, and the optimizer's settings."""

import random
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.config import Config
from zerocore.data import DataLoader
from zerocore.optim.interface import ShardOptimizer, group_settings
from zerocore.recompute.functions import get_cuda_rng_tracker
from zerocore.step.loss_scale import LossScaler
from zerocore.step.skips import SkipWatch
from zerocore.zero.accumulation import Accumulation
from zerocore.zero.model import ShardedModel
from zerocore.zero.topology import Topology

COUNTERS = ("global_steps", "global_samples", "skipped_steps")


@dataclass
class Progress:
    """How far a run has come."""

    global_steps: int
    global_samples: int
    skipped_steps: int
    micro_steps: int = 0
    consecutive_skips: int = 0
    loss_scaler: dict[str, Any] | None = None  # Only a dynamic scale has state.
    loader: dict[str, Any] | None = None
    window_position: int = 0
    window_terms: list[float] | None = None
    has_gradients: bool = False
    reached_boundary: bool = False


class TrainingState:
    """The attributes of `Engine` that a checkpoint saves or needs."""

    module: nn.Module
    settings: Config
    topology: Topology
    sharded: ShardedModel
    shard_optimizer: ShardOptimizer | None
    lr_scheduler: Any
    loss_scaler: LossScaler
    skip_watch: SkipWatch
    accumulation: Accumulation
    training_dataloader: DataLoader | None
    global_steps: int
    global_samples: int
    skipped_steps: int


def place_in_job(topology: Topology) -> tuple[int, int]:
    """This rank's model-parallel and data-parallel rank."""
    rank = topology.rank
    return topology.model_parallel.ranks.index(rank), topology.data_parallel.ranks.index(rank)


def module_state(model: ShardedModel) -> dict[str, Any]:
    """What the module's `state_dict` has beside the parameters: buffers and extra state."""
    names = {name for entry in model.entries for name in (entry.name, *entry.aliases)}
    parameters = {id(entry.parameter) for entry in model.entries}
    return {
        name: value
        for name, value in model.module.state_dict(keep_vars=True).items()
        if name not in names and id(value) not in parameters
    }


def collect_objects(engine: TrainingState) -> dict[str, Any]:
    """This rank's objects, by their names in the checkpoint."""
    objects: dict[str, Any] = {"progress": asdict(_progress(engine)), "random": _random_state()}
    if (optimizer := engine.shard_optimizer) is not None:
        objects["optimizer"] = {
            "kind": optimizer_kind(optimizer.source),
            "groups": group_settings(optimizer.source.param_groups),
            "shared": optimizer.shared_state(),
        }
    if hasattr(scheduler := engine.lr_scheduler, "state_dict"):
        objects["scheduler"] = {"kind": type(scheduler).__name__, "state": scheduler.state_dict()}
    # With a Hugging Face model's config, an export is all that `from_pretrained` needs.
    if hasattr(config := vars(engine.module).get("config"), "to_json_string"):
        objects["model_config"] = config.to_json_string()  # type: ignore[union-attr]
    return objects


def optimizer_kind(optimizer: torch.optim.Optimizer) -> str:
    """The class that says what the state means: 'Adam' also for AdamW and the fused ones."""
    classes = [each for each in type(optimizer).__mro__ if issubclass(each, torch.optim.Optimizer)]
    return classes[-2 if len(classes) > 1 else 0].__name__


def window_terms(engine: TrainingState, loss_scale: float) -> list[float]:
    """What must stay the same for the gradients of an open window to be of use."""
    return [len(engine.topology.data_parallel.ranks), engine.accumulation.steps, loss_scale]


def restore_progress(engine: TrainingState, progress: Progress, keep_window: bool) -> None:
    """Set the counters, the loss scale and the loader's position."""
    for name in COUNTERS:
        setattr(engine, name, getattr(progress, name))
    engine.skip_watch.consecutive = progress.consecutive_skips
    if progress.loss_scaler is not None:
        engine.loss_scaler.load_state_dict(progress.loss_scaler)
    if progress.loader is not None and engine.training_dataloader is not None:
        engine.training_dataloader.load_state_dict(progress.loader)
    engine.accumulation.resume(progress.micro_steps, progress.window_position if keep_window else 0)
    if keep_window:
        reducer = engine.sharded.reducer
        reducer.has_run, reducer.reached_boundary = (
            progress.has_gradients,
            progress.reached_boundary,
        )


def restore_random_state(state: dict[str, Any]) -> None:
    """Set the generators of Python, numpy, torch and this rank's device."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    accelerator = get_accelerator()
    if accelerator.name in state["devices"]:
        accelerator.set_rng_state(state["devices"][accelerator.name]["default"])
        get_cuda_rng_tracker().set_states(state["devices"][accelerator.name]["named"])


def _random_state() -> dict[str, Any]:
    accelerator = get_accelerator()
    device = {"default": accelerator.get_rng_state(), "named": get_cuda_rng_tracker().get_states()}
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "devices": {accelerator.name: device},
    }


def _progress(engine: TrainingState) -> Progress:
    scaler, loader, reducer = engine.loss_scaler, engine.training_dataloader, engine.sharded.reducer
    return Progress(
        engine.global_steps,
        engine.global_samples,
        engine.skipped_steps,
        micro_steps=engine.accumulation.micro_steps,
        consecutive_skips=engine.skip_watch.consecutive,
        loss_scaler=scaler.state_dict() if scaler.dynamic else None,
        loader=None if loader is None else loader.state_dict(),
        window_position=engine.accumulation.position,
        window_terms=window_terms(engine, scaler.scale),
        has_gradients=reducer.has_run,
        reached_boundary=reducer.reached_boundary,
    )
