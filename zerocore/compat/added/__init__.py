"""DeepSpeed's rarer attributes, which the alias adds to zerocore's classes and to `nn.Parameter`.

Subclasses would not do: scripts test for `DeepSpeedEngine`, and patch it, whichever `initialize`
made their engine. Nothing that a class already has is replaced.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from zerocore.accelerator import Accelerator
from zerocore.compat.added.accelerator import AcceleratorNames
from zerocore.compat.added.engine import GETTERS, EngineNames
from zerocore.compat.added.optimizer import SCHEDULE_NAMES, OptimizerNames, ScalerNames
from zerocore.compat.added.parameters import PARAMETER_NAMES
from zerocore.engine.engine import Engine
from zerocore.optim.engine_optimizer import EngineOptimizer
from zerocore.step.loss_scale import LossScaler

_ADDED: dict[type, Mapping[str, Any]] = {
    Accelerator: vars(AcceleratorNames),
    Engine: vars(EngineNames) | GETTERS,
    EngineOptimizer: vars(OptimizerNames),
    LossScaler: vars(ScalerNames),
    nn.Parameter: PARAMETER_NAMES,
    **SCHEDULE_NAMES,
}


@functools.cache
def add_names() -> None:
    """Called when a script first takes something from `deepspeed`."""
    for target, names in _ADDED.items():
        for name, value in names.items():
            if not (name.startswith("__") or hasattr(target, name)):
                setattr(target, name, value)
