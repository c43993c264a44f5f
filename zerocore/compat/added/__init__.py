"""DeepSpeed's rarer attributes, which the alias adds to zerocore's classes and to `nn.Parameter`.

Subclasses would not do: scripts test for `DeepSpeedEngine`, and patch it, whichever `initialize`
made their engine. Nothing that a class already has is replaced.
"""

import functools

from torch import nn

from zerocore.compat.added.engine import EngineNames
from zerocore.compat.added.parameters import PARAMETER_NAMES
from zerocore.engine.engine import Engine


@functools.cache
def add_names() -> None:
    """Called when a script first takes something from `deepspeed`."""
    for target, names in [
        (Engine, vars(EngineNames)),
        (nn.Parameter, PARAMETER_NAMES),
    ]:
        for name, value in names.items():
            if not hasattr(target, name):
                setattr(target, name, value)
