"""The Lion optimizer (Chen et al., 2023)."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from zerocore.config.builders import LionParams
from zerocore.config.loading import check_arguments
from zerocore.optim.per_tensor import PerTensorOptimizer


class Lion(PerTensorOptimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        check_arguments(LionParams, defaults)
        super().__init__(params, defaults)

    def _update(self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        if not state:
            state["exp_avg"] = torch.zeros_like(param)
        beta1, beta2 = group["betas"]
        direction = state["exp_avg"].lerp(grad, 1 - beta1).sign_()
        param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        state["exp_avg"].lerp_(grad, 1 - beta2)
