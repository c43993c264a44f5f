"""From the arguments of `initialize` and the config, to an optimizer that runs on pieces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zerocore.config import Config
from zerocore.errors import ConfigError
from zerocore.optim.adam import FusedAdam, ShardAdam, is_fusable
from zerocore.optim.adapter import TorchAdapter
from zerocore.optim.interface import (
    EngineOptimizer,
    ShardOptimizer,
    forbid_direct_load,
    forbid_direct_step,
    warn_of_empty_state,
)
from zerocore.optim.lamb import Lamb
from zerocore.optim.lion import Lion
from zerocore.optim.schedules import build_scheduler
from zerocore.optim.zenflow import ZenFlow
from zerocore.zero.model import ShardedModel


def choose_optimizer(
    given: Any, model: nn.Module, model_parameters: Any, config: Config, ranks: int
) -> torch.optim.Optimizer | None:
    """The script's optimizer, else the result of its factory, else the config's, else None."""
    if isinstance(given, EngineOptimizer):
        given = given.optimizer
    if given is None and config.optimizer is None:
        return None
    optimizer = given
    if not isinstance(given, torch.optim.Optimizer):
        parameters = list(model.parameters() if model_parameters is None else model_parameters)
        if given is None and not parameters:
            return None
        if given is None:
            optimizer = _build_from_config(config, parameters)
        elif callable(given):
            optimizer = given(parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, or a "
            "function that makes one from the parameters."
        )
    if config.zero_optimization.zenflow is not None and not is_fusable(optimizer):
        raise ConfigError(
            f"zero_optimization.zenflow needs Adam or AdamW, without amsgrad, maximize or step "
            f"hooks, but the optimizer is {type(optimizer).__name__}. Change it, or remove zenflow."
        )
    if not is_fusable(optimizer):
        TorchAdapter.check(optimizer, config.zero_optimization.stage > 0 and ranks > 1)
    return optimizer


def run_on_pieces(
    optimizer: torch.optim.Optimizer,
    model: ShardedModel,
    config: Config,
    steps_per_epoch: Callable[[], int | None],
) -> ShardOptimizer:
    """The fused op where it applies, and otherwise the optimizer's own `step`."""
    # torch's schedulers warn unless they see this, and the fused op never sets it.
    optimizer._opt_called = True  # type: ignore[attr-defined]
    shards: ShardOptimizer
    if (zenflow := config.zero_optimization.zenflow) is not None:
        shards = ZenFlow(optimizer, model, zenflow, steps_per_epoch)
    else:
        shards = (ShardAdam if is_fusable(optimizer) else TorchAdapter)(optimizer, model)
    model.on_close.enter_context(optimizer.register_step_pre_hook(forbid_direct_step))
    model.on_close.enter_context(optimizer.register_load_state_dict_pre_hook(forbid_direct_load))
    model.on_close.enter_context(optimizer.register_state_dict_pre_hook(warn_of_empty_state))
    return shards


def choose_scheduler(given: Any, optimizer: torch.optim.Optimizer | None, config: Config) -> Any:
    """The script's scheduler, else the result of its factory, else the config's, else None."""
    if hasattr(given, "step") and not isinstance(given, type):
        return given
    if optimizer is None:
        return None
    if callable(given):
        return given(optimizer)
    if given is not None:
        raise ConfigError(
            f"lr_scheduler is a {type(given).__name__}. Pass an object with a step() method, or a "
            "function that makes one from the optimizer."
        )
    section = config.scheduler
    return section and build_scheduler(section.type, section.params, optimizer)


def _build_from_config(config: Config, parameters: list[Any]) -> torch.optim.Optimizer:
    section = config.optimizer
    assert section is not None
    for key, obstacle in section.obstacles().items():
        raise ConfigError(f"optimizer.{key}: {obstacle}")
    arguments = dict(section.params)
    kind = {"Lion": Lion, "Lamb": Lamb}.get(section.type) or getattr(torch.optim, section.type)
    if section.type in ("Adam", "AdamW"):
        kind = FusedAdam
        if section.type == "AdamW":
            arguments["adam_w_mode"] = True
        if arguments.pop("torch_adam", False) and arguments.get("adam_w_mode", True):
            arguments.setdefault("weight_decay", 0.01)
    try:
        return kind(parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"optimizer: {section.type} cannot be built: {error}") from error
