"""Letting Hugging Face's Trainer train after it has trained or evaluated.

`train()` has accelerate destroy and forget the last engine. Trainer then takes that engine for a
prepared model, so nothing calls `initialize`, and backward finds no engine.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from zerocore.engine.engine import Engine
from zerocore.wrapping import wrap_once


def mend_trainer() -> None:
    """Have Trainer prepare its model anew in that case, if the script has imported it."""
    if module := sys.modules.get("transformers.trainer"):
        wrap_once(getattr(module, "Trainer", None), "_wrap_model", _wrap_model)


def _wrap_model(
    usual: Callable[..., Any], trainer: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    is_forgotten = getattr(trainer.accelerator, "deepspeed_engine_wrapped", model) is None
    if isinstance(model, Engine) and is_forgotten:
        model = trainer.model
    return usual(trainer, model, *args, **kwargs)
