"""The names of the returned optimizer, of its loss scaler, and of the schedules."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from zerocore.errors import UsageError
from zerocore.optim.engine_optimizer import EngineOptimizer
from zerocore.optim.schedules import OneCycle, WarmupLR


def _other_name(name: str) -> property:
    return property(operator.attrgetter(name), lambda owner, value: setattr(owner, name, value))


class OptimizerNames(EngineOptimizer):
    _engine: Any

    loss_scale_config = property(operator.attrgetter("loss_scaler"))

    def get_lr(self) -> float:
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def needs_scaler(self) -> bool:
        return self.loss_scaler.is_active

    def override_loss_scale(self, loss_scale: float) -> None:
        """Use this static scale from now on."""
        if not loss_scale > 0:
            raise UsageError(f"The loss scale is {loss_scale}. Use a number above 0.")
        if loss_scale != self.loss_scaler.scale and self._model.reducer.has_gradients():
            raise UsageError(
                "The gradients so far have the old loss scale. Call override_loss_scale after "
                "the step that updates."
            )
        self.loss_scaler.scale, self.loss_scaler.dynamic = float(loss_scale), False

    def backward(self, loss: torch.Tensor, retain_graph: bool = False) -> None:
        """As the engine's, but the loss is not divided by the number of micro-batches."""
        self._engine.backward(loss, retain_graph, scale_wrt_gas=False)


class ScalerNames:
    cur_scale = loss_scale = _other_name("scale")
    scale_window = _other_name("window")
    min_scale = _other_name("minimum")
    cur_iter = _other_name("steps")
    dynamic_loss_scale = _other_name("dynamic")


def _bounds(name: str) -> property:
    """A setting that the schedule has once, or for each parameter group."""

    def get(schedule: Any) -> list[float]:
        is_optimizers = getattr(schedule, name) is None
        return list(schedule._original_lrs()) if is_optimizers else schedule._per_group(name)

    return property(get, lambda schedule, rates: setattr(schedule, name, rates))


SCHEDULE_NAMES: dict[type, Mapping[str, Any]] = {
    WarmupLR: {"min_lrs": _bounds("warmup_min_lr"), "max_lrs": _bounds("warmup_max_lr")},
    OneCycle: {"min_lrs": _bounds("cycle_min_lr"), "max_lrs": _bounds("cycle_max_lr")},
}
