"""Adam and AdamW on the fused op."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from zerocore.errors import ConfigError
from zerocore.op_builder import AdamSegment, AdamSettings, SplitMaster, ops_for
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.params import Fragment
from zerocore.zero.store import Tier, state_name

MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam(torch.optim.Adam):
    """torch's Adam with DeepSpeed's arguments and defaults. Under an engine it runs fused."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            (float(betas[0]), float(betas[1])),
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=adam_w_mode,
        )
        self.defaults["bias_correction"] = bias_correction
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)

    def step(self, closure: Any = None) -> Any:
        if not all(group["bias_correction"] for group in self.param_groups):
            raise ConfigError(
                "bias_correction=False needs the fused step: pass the optimizer to "
                "zerocore.initialize, without amsgrad or maximize."
            )
        return super().step(closure)


def is_fusable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the fused op does exactly what this optimizer's `step` would."""
    known = (torch.optim.Adam, torch.optim.AdamW, FusedAdam)
    return (
        isinstance(optimizer, torch.optim.Adam)
        and _step_owner(type(optimizer)) in known
        and not any(group["amsgrad"] or group["maximize"] for group in optimizer.param_groups)
    )


def _step_owner(kind: type) -> type:
    """The class whose `step` is meant, looking past the wrapper that torch puts on each."""
    step = inspect.unwrap(kind.step)  # type: ignore[attr-defined]
    owners = [each for each in kind.__mro__ if "step" in vars(each)]
    return next(each for each in reversed(owners) if inspect.unwrap(vars(each)["step"]) is step)


def adam_settings(group: dict[str, Any]) -> AdamSettings:
    """A parameter group's current settings, for the op."""
    beta1, beta2 = map(float, group["betas"])
    return AdamSettings(
        float(group["lr"]),
        beta1,
        beta2,
        float(group["eps"]),
        float(group["weight_decay"]),
        decoupled=group["decoupled_weight_decay"],
        bias_correction=group.get("bias_correction", True),
    )


class ShardAdam(ShardOptimizer):
    """Unscales, clips, steps and writes the 16-bit weights, in one pass over each fragment."""

    def update(self, multiplier: float) -> None:
        if self.model.optimizer_tier is Tier.DEVICE:
            self._step(self.model.used_fragments(), multiplier)
            return
        for bucket in self.model.trained_buckets:
            self._step(bucket.used_fragments(), multiplier)
            if bucket.param_copy is not None:  # It travels to the device while the next computes.
                bucket.param_copy.write_back()

    def _step(self, used: Iterable[Fragment], multiplier: float) -> None:
        for group, fragments in self.by_group(used):
            if segments := [_advance(fragment) for fragment in fragments]:
                ops_for(segments[0].master.device).adam(segments, adam_settings(group), multiplier)


def _advance(fragment: Fragment) -> AdamSegment:
    state = fragment.state
    if not state:
        state["step"] = 0
        for key in MOMENTS:
            state[key] = fragment.bucket.store.fragments(state_name(key))[fragment.index].zero_()
    state["step"] = step = int(state["step"]) + 1
    master, tensors = fragment.stored_master, (fragment.grad, state["exp_avg"], state["exp_avg_sq"])
    if isinstance(master, SplitMaster):
        return AdamSegment(master.remainder, *tensors, master.weight, step, master.ties)
    return AdamSegment(master, *tensors, fragment.weight, step)
