"""`deepspeed.initialize`: zerocore's, plus what scripts and TRL then look for on its results."""

import functools
import inspect
from typing import Any

from torch import nn

import zerocore
from zerocore.compat import groups
from zerocore.compat.logs import summary_shown_under_trainer
from zerocore.compat.saved_weights import mark_saved_weights
from zerocore.compat.sequence import serve_sequence_parallel_trainer
from zerocore.compat.timers import SynchronizedWallClockTimer
from zerocore.compat.trainer import survive_trainer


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


@functools.wraps(zerocore.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    with summary_shown_under_trainer():
        engine, optimizer, *rest = zerocore.initialize(*args, **kwargs)
    given = inspect.signature(initialize).bind(*args, **kwargs).arguments
    vars(engine).update(
        client_optimizer=given.get("optimizer"),
        client_lr_scheduler=given.get("lr_scheduler"),
        training_data=given.get("training_data"),
        collate_fn=given.get("collate_fn"),
        timers=SynchronizedWallClockTimer(),
    )
    survive_trainer(engine)
    serve_sequence_parallel_trainer(engine)
    groups.note_mesh(engine.train_state.mesh, engine.mpu)
    if optimizer is None and engine.zero_optimization_partition_weights():
        vars(engine)["optimizer"] = _ParameterOffload(engine.module)
    elif engine.zero_optimization_partition_weights():
        vars(optimizer)["parameter_offload"] = _ParameterOffload(engine.module)
        mark_saved_weights()
    return engine, optimizer, *rest
