"""Small functions that scripts and libraries import from DeepSpeed."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.compat import groups
from zerocore.compat.logs import log_dist
from zerocore.compat.refused import MoE
from zerocore.compat.timers import SynchronizedWallClockTimer
from zerocore.data.streams import seed_generators
from zerocore.errors import UnsupportedError
from zerocore.recompute.functions import checkpoint
from zerocore.step.loss_scale import autocast_dtype
from zerocore.torch_internals import tree_map_only

# Tensors and modules


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies that do not drag a whole bucket into the file. Tied tensors stay tied."""
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in copies:
            copies[view] = tensor.detach().to(device, copy=True)
        return copies[view]

    return tree_map_only(torch.Tensor, clone, item)


def move_to_device(
    item: Any, device: Any, criterion_func: Callable[[Any], bool] | None = None
) -> Any:
    """Move the tensors in nested containers, or those that `criterion_func` picks, in place."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if criterion_func is None or criterion_func(tensor):
            tensor.data = tensor.data.to(device)
        return tensor

    return tree_map_only(torch.Tensor, move, item)


def recursive_getattr(model: Any, module_name: str) -> Any:
    """Follow a dotted name."""
    return functools.reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    """Set the last part of a dotted name."""
    *parents, name = module_name.split(".")
    setattr(functools.reduce(getattr, parents, model), name, module)


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """transformers replaces this while it loads a model. `zero.Init` wraps no constructor."""
    return fn


# Parameters and gradients


def is_zero_param(parameter: Any) -> bool:
    return torch.is_tensor(parameter) and hasattr(parameter, "ds_id")


def is_moe_param(param: torch.Tensor) -> bool:
    """Whether it has the mark of DeepSpeed's experts."""
    return not getattr(param, "allreduce", True)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Any, max_group_size: int | None = None
) -> list[dict[str, Any]]:
    """The groups as they are, since they can hold none of DeepSpeed's experts."""
    given = [param_groups] if isinstance(param_groups, dict) else param_groups
    listed = [{**group, "params": list(group["params"])} for group in given]
    if any(is_moe_param(parameter) for group in listed for parameter in group["params"]):
        MoE()
    return listed


def clip_grad_norm_(
    parameters: Any, max_norm: float, norm_type: float = 2, mpu: Any = None
) -> torch.Tensor:
    """torch's, which works at every stage."""
    if mpu is not None and groups.get_model_parallel_world_size() > 1:
        raise UnsupportedError(
            "clip_grad_norm_ does not add up the norm across model-parallel ranks. Set "
            "gradient_clipping in the config, which does."
        )
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def get_global_norm(norm_list: Iterable[float]) -> float:
    return math.hypot(*norm_list)


class DummyOptim:
    """Holds parameters, and updates none."""

    def __init__(self, params: Any) -> None:
        self.param_groups = [{"params": params}]


# The device


def set_random_seed(seed: int) -> None:
    """Of Python, numpy, torch and every device."""
    seed_generators(seed)
    get_accelerator().manual_seed_all(seed)


def empty_cache() -> None:
    """Give cached memory back, and start measuring a new peak."""
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()


def memory_status(msg: str, print_rank: int = -1, reset_max: bool = False) -> None:
    """Log the memory of one rank, or with -1 of all."""
    if reset_max:
        get_accelerator().reset_peak_memory_stats()
    log_dist(msg + SynchronizedWallClockTimer.memory_usage(), [print_rank])


def is_current_accelerator_supported() -> bool:
    return get_accelerator().is_available()


def instrument_w_nvtx(func: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that makes each call a range for the profiler."""

    @functools.wraps(func)
    def instrumented(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        get_accelerator().range_push(func.__qualname__)
        try:
            return func(*args, **kwargs)
        finally:
            get_accelerator().range_pop()

    return instrumented


def autocast_if_enabled(engine: Any) -> AbstractContextManager[Any]:
    """A block with the config's `torch_autocast`. Where that is off, so is an outer autocast."""
    dtype = autocast_dtype(engine.settings)
    return torch.autocast(engine.device.type, dtype, enabled=dtype is not None)


# Checkpoints of both kinds


class CheckpointFunction:
    @staticmethod
    def apply(run_function: Callable[..., Any], all_outputs: list[Any], *args: Any) -> Any:
        """`checkpointing.checkpoint`, which also adds its results to `all_outputs`."""
        result = checkpoint(run_function, *args)
        all_outputs += result if isinstance(result, tuple) else [result]
        return result


class TorchCheckpointEngine:
    """`torch.save` and `torch.load`, for a script's own files. The engine does not use it."""

    def __init__(self, config_params: Any = None, mmap: bool = False) -> None:
        self.mmap = mmap

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        os.makedirs(path, exist_ok=exist_ok)

    def create(self, info: Any) -> None:
        """A file needs no preparation."""

    def save(self, state_dict: Any, path: Any) -> None:
        torch.save(state_dict, path)

    def load(self, path: Any, map_location: Any = None) -> Any:
        """As DeepSpeed's, it unpickles any object."""
        return torch.load(path, map_location, weights_only=False, mmap=self.mmap or None)

    def commit(self, info: Any) -> bool:
        """`save` has written all."""
        return True
