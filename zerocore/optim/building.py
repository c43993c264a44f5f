"""From the arguments of `initialize` and the config, to an optimizer that runs on fragments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from zerocore.config import Config
from zerocore.errors import ConfigError
from zerocore.log import is_first_rank, warn_once
from zerocore.optim import state_dicts, zenflow
from zerocore.optim.adam import MOMENTS, FusedAdam, ShardAdam, check_state_dtypes, is_fusable
from zerocore.optim.adapter import ElementwiseAdapter
from zerocore.optim.engine_optimizer import EngineOptimizer
from zerocore.optim.hooks import guard
from zerocore.optim.kinds import check_steppable, count_states, is_elementwise
from zerocore.optim.lamb import Lamb
from zerocore.optim.lion import Lion
from zerocore.optim.muon import Muon, ShardMuon
from zerocore.optim.schedules import build_scheduler
from zerocore.optim.tiled import TiledAdam, TiledAdapter
from zerocore.optim.whole.family import check_inner_optimizers
from zerocore.optim.whole.methods import wrap_methods
from zerocore.optim.whole.optimizer import WholeAdapter
from zerocore.torch_internals import replaced_step
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import BucketPlan, declare_buffers
from zerocore.zero.store import TIERS, Buffer, Tier

_TILED: dict[type[ShardOptimizer], type[ShardOptimizer]] = {
    ShardAdam: TiledAdam,
    ElementwiseAdapter: TiledAdapter,
}


def choose_optimizer(
    given: Any, model: nn.Module, model_parameters: Any, config: Config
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
            optimizer = _build_from_config(config, parameters, model)
        elif callable(given):
            optimizer = given(parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, or a "
            "function that makes one from the parameters."
        )
    return optimizer


class OptimizerFactory:
    """Runs an optimizer on fragments: on the fused op where that applies, else by its own step."""

    def __init__(
        self,
        source: torch.optim.Optimizer,
        config: Config,
        steps_per_epoch: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.source = source
        self._config, self._steps_per_epoch = config, steps_per_epoch
        self._zenflow = config.zero_optimization.zenflow
        self._worker: zenflow.Worker | None = None
        self._is_guarded = False
        self._owners: dict[int, int] = {}  # Of whole parameters, by id. They outlast a rebuild.

    @property
    def needs_whole_parameters(self) -> bool:
        """Whether each parameter's state is on one rank, and in no store."""
        return self._kind() is WholeAdapter

    @property
    def tier(self) -> Tier:
        """Where the state lives. A step on whole parameters has all of it in memory anyway."""
        tier = TIERS[self._config.zero_optimization.offload_optimizer.device]
        return Tier.HOST if tier is Tier.DISK and self.needs_whole_parameters else tier

    def check(self) -> None:
        """Refuse what `build` could not make."""
        wants_disk = self._config.zero_optimization.offload_optimizer.device == "nvme"
        if wants_disk and self.tier is Tier.HOST and is_first_rank():
            warn_once(
                f'offload_optimizer.device "nvme" acts as "cpu": {type(self.source).__name__} '
                "steps whole parameters, with all of its state in memory."
            )
        self.check_optimizer()
        if self._zenflow is not None:
            zenflow.steps_between_selections(self._zenflow, self._steps_per_epoch())

    def check_optimizer(self) -> None:
        """Refuse an optimizer that cannot run on fragments."""
        state_dicts.check_share(self.source, self.source.param_groups)
        check_state_dtypes(self.source, self._config)
        if is_fusable(self.source):
            return
        if self._zenflow is not None:
            raise ConfigError(
                "zero_optimization.zenflow needs Adam or AdamW, without amsgrad or maximize, but "
                f"the optimizer is {type(self.source).__name__}. Change it, or remove zenflow."
            )
        check_steppable(self.source)
        check_inner_optimizers(self.source)

    def check_placements(self, infos: Sequence[ParamInfo]) -> None:
        """Refuse an optimizer that needs whole parameters, where no one rank can be given them."""
        for info in infos if self._kind() in (WholeAdapter, ShardMuon) else ():
            if info.is_trained and (info.split or info.placement.groups > 1):
                feature = "tensor parallelism" if info.split else "mics_shard_size"
                raise ConfigError(
                    f"{type(self.source).__name__} needs all of {info.name} on one rank, which is "
                    f"not supported with {feature}. Use an element-wise optimizer, such as AdamW; "
                    'data_types.optimizer_state_dtype "int8" makes its state small.'
                )

    def declare_buffers(self, plan: BucketPlan, states: int | None = None) -> dict[str, Buffer]:
        """A bucket's buffers. One that allocates its own state is counted as keeping `states`."""
        is_fused = is_fusable(self.source)
        states = count_states(self.source) if states is None else states
        keys = MOMENTS if is_fused else [f"#{n}" for n in range(states)]
        is_narrow = is_fused and self._zenflow is None
        buffers = declare_buffers(plan, self._config, keys, is_narrow, self.tier)
        if self._zenflow is None or not plan.is_trained:
            return buffers
        return zenflow.declare_buffers(plan, buffers, self._config)

    def build(self, model: ShardedModel) -> ShardOptimizer:
        """An optimizer without state, for the model's current buckets."""
        source, undo = self.source, model.on_close
        kind = self._kind()
        if not self._is_guarded:
            self._is_guarded = True
            guard(source, undo)
            if kind is WholeAdapter:
                wrap_methods(source, model)
        if kind is WholeAdapter:
            return WholeAdapter(source, model, self._owners)
        if self._zenflow is None:
            return (_TILED.get(kind, kind) if self.tier is Tier.DISK else kind)(source, model)
        if self._worker is None:
            self._worker = zenflow.start_worker(self._zenflow)
            undo.callback(self._worker.close)
        return zenflow.ZenFlow(source, model, self._zenflow, self._worker, self._steps_per_epoch())

    def find_change(self, built: ShardOptimizer) -> str | None:
        """Why that no longer does what the optimizer's own `step` would, in words."""
        if (
            type(built) is WholeAdapter
            or (kind := self._kind()) is ShardAdam
            or isinstance(built, kind)
        ):
            return None
        return "the optimizer's `step`, amsgrad or maximize was changed"

    def _kind(self) -> type[ShardOptimizer]:
        if is_fusable(self.source):
            return ShardAdam
        if type(self.source) is Muon and not replaced_step(self.source):
            return ShardMuon
        return ElementwiseAdapter if is_elementwise(self.source) else WholeAdapter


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


def _build_from_config(
    config: Config, parameters: list[Any], model: nn.Module
) -> torch.optim.Optimizer:
    section = config.optimizer
    assert section is not None
    for key, obstacle in section.obstacles().items():
        raise ConfigError(f"optimizer.{key}: {obstacle}")
    arguments = dict(section.params)
    kind = {"Lion": Lion, "Lamb": Lamb}.get(section.type) or getattr(torch.optim, section.type)
    if section.type == "Muon":
        kind, arguments["model"] = Muon, model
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
