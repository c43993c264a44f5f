"""The Lamb optimizer (You et al., 2020)."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from zerocore.config.builders import LambParams
from zerocore.config.loading import check_arguments
from zerocore.optim.per_tensor import PerTensorOptimizer


class Lamb(PerTensorOptimizer):
    """Adam with each tensor's update scaled by its trust ratio, |weight| / |update|.

    The ratio is a property of a whole tensor, so this must not run on slices of one. As in
    DeepSpeed, the bias correction scales the step size and stays out of the ratio.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        *,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
        }
        check_arguments(LambParams, defaults)
        super().__init__(params, defaults)

    def _update(self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"] = torch.zeros_like(param)
            state["exp_avg_sq"] = torch.zeros_like(param)
        beta1, beta2 = group["betas"]
        state["step"] += 1
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)

        if group["eps_inside_sqrt"]:
            denominator = square.add(group["eps"]).sqrt_()
        else:
            denominator = square.sqrt().add_(group["eps"])
        update = mean.div(denominator).add_(param, alpha=group["weight_decay"])

        weight_norm, update_norm = param.norm(), update.norm()
        ratio = (weight_norm / update_norm).clamp_(group["min_coeff"], group["max_coeff"])
        trust = torch.where((weight_norm > 0) & (update_norm > 0), ratio, 1.0)

        step_size = group["lr"]
        if group["bias_correction"]:
            step = float(state["step"])
            step_size = step_size * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        param.addcmul_(update, trust, value=-step_size)
