"""`deepspeed.initialize`: zerocore's, plus the private names that TRL reaches for at stage 3."""

import functools
from typing import Any

import torch
from torch import nn

import zerocore
from zerocore.compat import groups
from zerocore.compat.trainer import survive_trainer
from zerocore.zero.backward import backward_pass
from zerocore.zero.stage3.sharded_param import ZeroParamStatus


class _ParameterOffload:
    """Where TRL removes DeepSpeed's hooks in order to generate inside `GatheredParameters`.

    zerocore's hooks leave such parameters alone, so there are none to remove or put back.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        for submodule in module.modules():
            vars(submodule)["ds_external_parameters"] = tuple  # Callable, empty and picklable.
        for parameter in module.parameters():
            vars(parameter)["ds_active_sub_modules"] = set()

    def __bool__(self) -> bool:
        """An engine that only evaluates shows this as its `optimizer`, which it is not."""
        return False

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass

    _register_hooks_recursively = _register_deepspeed_module  # Its name before DeepSpeed 0.16.4.


class _StatusOfSavedWeight:
    """`ds_status` of a weight in `ctx.saved_tensors`, which TRL's fused losses read in backward.

    Stage 3 saves weights through a hook, so autograd hands them back whole, but as new tensors
    without attributes. Only their class can answer, and it does so in backward alone.
    """

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> Any:
        if tensor is None:  # torch.compile looks up each name, and wants a descriptor's `__set__`.
            return None
        if type(tensor) is torch.Tensor and backward_pass.is_running:
            return ZeroParamStatus.AVAILABLE
        raise AttributeError(f"{owner.__name__!r} object has no attribute 'ds_status'")


@functools.wraps(zerocore.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    engine, optimizer, *rest = zerocore.initialize(*args, **kwargs)
    survive_trainer(engine)
    groups.note_mesh(engine.train_state.mesh, engine.mpu)
    if optimizer is None and engine.zero_optimization_partition_weights():
        vars(engine)["optimizer"] = _ParameterOffload(engine.module)
    elif engine.zero_optimization_partition_weights():
        vars(optimizer)["parameter_offload"] = _ParameterOffload(engine.module)
        torch.Tensor.ds_status = _StatusOfSavedWeight()  # type: ignore[attr-defined]
    return engine, optimizer, *rest
