"""A run's state beside its tensors: counters, generators, and the optimizer's settings."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerocore.accelerator import get_accelerator
from zerocore.checkpoint import hugging_face
from zerocore.optim.engine_optimizer import group_settings
from zerocore.parallel.mesh import Mesh
from zerocore.recompute.functions import get_cuda_rng_tracker
from zerocore.train_state import TrainState
from zerocore.zero.model import ShardedModel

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


def place_in_job(mesh: Mesh) -> tuple[int, int]:
    """This rank's model-parallel and data-parallel rank."""
    return mesh.model.index(mesh.rank), mesh.shard.index(mesh.rank)


def model_sizes(mesh: Mesh) -> tuple[int, int]:
    """The manifest's `model_parallel_size` and `tensor_parallel_size`."""
    return (1, len(mesh.model)) if mesh.splits_layers else (len(mesh.model), 1)


def module_state(model: ShardedModel) -> dict[str, Any]:
    """What the module's `state_dict` has beside the parameters: buffers and extra state."""
    names = {name for info in model.infos for name in (info.name, *info.aliases)}
    parameters = {id(info.parameter) for info in model.infos}
    return {
        name: value
        for name, value in model.module.state_dict(keep_vars=True).items()
        if name not in names and id(value) not in parameters
    }


def position_of(run: TrainState) -> dict[str, Any]:
    """Those objects that change between two updates."""
    return {"progress": vars(_progress(run)), "random": _random_state()}


def collect_objects(run: TrainState, position: dict[str, Any] | None) -> dict[str, Any]:
    """This rank's objects, by their names in the checkpoint, with any earlier `position_of`."""
    objects = dict(position or position_of(run))
    if (optimizer := run.optimizer) is not None:
        optimizer.check_can_save()
        objects["optimizer"] = {
            "kind": optimizer_kind(optimizer.source),
            "groups": group_settings(optimizer.source.param_groups),
            "shared": optimizer.shared_state(),
        }
    if hasattr(scheduler := run.lr_scheduler, "state_dict"):
        objects["scheduler"] = {"kind": type(scheduler).__name__, "state": scheduler.state_dict()}
    return objects | hugging_face.describe(run.model.module)


def optimizer_kind(optimizer: torch.optim.Optimizer) -> str:
    """The class that says what the state means: 'Adam' also for AdamW and the fused ones."""
    classes = [each for each in type(optimizer).__mro__ if issubclass(each, torch.optim.Optimizer)]
    return classes[-2 if len(classes) > 1 else 0].__name__


def window_terms(run: TrainState, loss_scale: float) -> list[float]:
    """What must stay the same for the gradients of an open window to be of use."""
    mesh = run.mesh
    groups = len(mesh.shard) // mesh.optimizer_shards(run.config)
    sizes = [mesh.sequence_parallel_size, model_sizes(mesh)[1], groups]
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return [len(mesh.shard), run.accumulation.steps, loss_scale, *sizes]


def restore_progress(run: TrainState, progress: Progress, keep_window: bool) -> None:
    """Set the counters, the loss scale and the loader's position."""
    for name in COUNTERS:
        setattr(run, name, getattr(progress, name))
    run.skip_watch.consecutive = progress.consecutive_skips
    if progress.loss_scaler is not None:
        run.loss_scaler.load_state_dict(progress.loss_scaler)
    if progress.loader is not None and run.loader is not None:
        run.loader.load_state_dict(progress.loader)
    run.accumulation.resume(progress.micro_steps, progress.window_position if keep_window else 0)
    if keep_window:
        run.model.reducer.resume(progress.has_gradients, progress.reached_boundary)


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


def _progress(run: TrainState) -> Progress:
    scaler, loader, reducer = run.loss_scaler, run.loader, run.model.reducer
    return Progress(
        run.global_steps,
        run.global_samples,
        run.skipped_steps,
        micro_steps=run.accumulation.micro_steps,
        consecutive_skips=run.skip_watch.consecutive,
        loss_scaler=scaler.state_dict() if scaler.dynamic else None,
        loader=None if loader is None else loader.state_dict(),
        window_position=run.accumulation.position,
        window_terms=window_terms(run, scaler.scale),
        has_gradients=reducer.has_run,
        reached_boundary=reducer.reached_boundary,
    )
