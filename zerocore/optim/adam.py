"""Adam and AdamW on the fused op."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from zerocore.config import Config
from zerocore.config.rules import BF16_STATE_KEYS
from zerocore.errors import ConfigError
from zerocore.log import is_first_rank, warn_once
from zerocore.op_builder import AdamSegment, AdamSettings, SplitMaster, ops_for
from zerocore.torch_internals import replaced_step
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.params import Fragment
from zerocore.zero.plan import moment_dtype
from zerocore.zero.quantized_view import QuantizedView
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
        and not replaced_step(optimizer)
        and not any(group["amsgrad"] or group["maximize"] for group in optimizer.param_groups)
    )


def _step_owner(kind: type) -> type:
    """The class whose `step` is meant, looking past the wrapper that torch puts on each."""
    step = inspect.unwrap(kind.step)  # type: ignore[attr-defined]
    owners = [each for each in kind.__mro__ if "step" in vars(each)]
    return next(each for each in reversed(owners) if inspect.unwrap(vars(each)["step"]) is step)


def give_step_as_tensor(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """`ShardAdam` counts in an int, which Adam's own `step` does not take."""
    if isinstance(optimizer, torch.optim.Adam) and isinstance(state.get("step"), int):
        state["step"] = torch.tensor(float(state["step"]), device="cpu")


def can_quantize_state(optimizer: torch.optim.Optimizer, config: Config) -> bool:
    """Whether 8-bit state is possible, and not yet in use."""
    is_off = moment_dtype(config) is not torch.int8
    return is_off and is_fusable(optimizer) and config.zero_optimization.zenflow is None


def check_state_dtypes(optimizer: torch.optim.Optimizer, config: Config) -> None:
    """Only the fused step has state of under 32 bits. DeepSpeed's keys for it are not refused."""
    has_zenflow = config.zero_optimization.zenflow is not None
    if is_fusable(optimizer) and not has_zenflow:
        return
    needs = (
        "needs Adam or AdamW, without amsgrad, maximize or ZenFlow, but the optimizer is "
        f"{type(optimizer).__name__}{' under ZenFlow' * has_zenflow}."
    )
    if config.data_types.optimizer_state_dtype not in (None, "float32"):
        raise ConfigError(f"data_types.optimizer_state_dtype {needs} Change it, or remove the key.")
    for key in BF16_STATE_KEYS:
        if getattr(config.bf16, key) and is_first_rank():
            warn_once(f"bf16.{key} has no effect: it {needs}")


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

    def discard_pending(self) -> None:
        # Or a load would read into 8-bit state chunk by chunk, and old values that share a block
        # with the start of a chunk would round those before it.
        for fragment in self.model.fragments():
            fragment.state = {}

    def _step(self, used: Iterable[Fragment], multiplier: float) -> None:
        for group, fragments in self.by_group(used):
            if segments := [_advance(fragment) for fragment in fragments]:
                ops_for(segments[0].master.device).adam(segments, adam_settings(group), multiplier)


def _advance(fragment: Fragment) -> AdamSegment:
    state, store = fragment.state, fragment.bucket.store
    if not state:
        state["step"] = 0
        for key in MOMENTS:
            state[key] = moment = store.fragments(state_name(key))[fragment.index]
            for tensor in moment.stored if isinstance(moment, QuantizedView) else [moment]:
                tensor.zero_()
    state["step"] = step = int(state["step"]) + 1

    master, weight, ties = fragment.stored_master, fragment.weight, None
    if isinstance(master, SplitMaster):
        weight, master, ties = master
    first, second, scales = state["exp_avg"], state["exp_avg_sq"], None
    if isinstance(first, QuantizedView):
        (first, second), scales = zip(first.stored, second.stored, strict=True)
    start = fragment.elements.start
    return AdamSegment(master, fragment.grad, first, second, weight, step, ties, scales, start)
