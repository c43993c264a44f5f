"""Two steps of transformers' `from_pretrained` that go wrong on a model from `zero.Init`.

Its stage 3 loader overlooks `ignore_mismatched_sizes`, and models such as ResNet then ask for the
shapes of weights that it has not gathered. No call to the engine lies in either path, so the two
functions are wrapped. A release that lacks one is left alone.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zerocore.log import is_first_rank, logger
from zerocore.parallel.mesh import world_control
from zerocore.wrapping import wrap_once
from zerocore.zero.stage3.sharded_param import drop_stand_in, is_sharded, set_stand_in


def mend_from_pretrained() -> None:
    """Wrap the two functions, once, if the script has imported them."""
    if modeling := sys.modules.get("transformers.modeling_utils"):
        wrap_once(modeling, "_load_state_dict_into_zero3_model", _load)
        wrap_once(
            getattr(modeling, "PreTrainedModel", None), "_initialize_missing_keys", _with_shapes
        )


def _load(
    usual: Callable[..., Any], model: nn.Module, state: Any, *args: Any, **kwargs: Any
) -> Any:
    """Load, but count parameters of another shape as missing if the script has asked for that."""
    options: Any = args[0] if args else kwargs.get("load_config")
    if not hasattr(options, "ignore_mismatched_sizes"):
        return usual(model, state, *args, **kwargs)
    skipped: list[str] = []
    with ExitStack() as hooks:
        # It refuses tensor parallelism, which here begins only in `initialize`.
        config = sys.modules[usual.__module__].deepspeed_config() or {}
        if "tensor_parallel" in config:
            hooks.callback(config.update, tensor_parallel=config.pop("tensor_parallel"))
        for module in model.modules() if options.ignore_mismatched_sizes else ():
            skip = functools.partial(_skip_mismatches, skipped)
            hooks.enter_context(module.register_load_state_dict_pre_hook(skip))
        errors, missing = usual(model, state, *args, **kwargs)
    # Only the first rank has loaded, and it must not raise or initialize weights alone.
    found = [errors, skipped] if errors or skipped else None
    errors, skipped = world_control("from_pretrained").gather(found, receives=True).get(0, ([], []))
    for name in skipped:
        vars(model.get_parameter(name))["_is_hf_initialized"] = False
    if skipped and is_first_rank():
        logger.warning("Saved with another shape, and so initialized anew: %s", ", ".join(skipped))
    return errors, {*missing, *skipped}


def _skip_mismatches(
    skipped: list[str], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    for name, parameter in module.named_parameters(prefix[:-1], recurse=False):
        if name in state and state[name].shape != parameter.shape:
            skipped.append(name)
            state[name] = torch.zeros_like(parameter)


def _with_shapes(usual: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run each module's initializer, with the true shapes on the weights that it will not touch."""
    with ExitStack() as undo:
        for parameter in model.parameters():
            if is_sharded(parameter):
                set_stand_in(parameter)
                undo.callback(drop_stand_in, parameter)
        return usual(model, *args, **kwargs)
