"""DeepSpeed's host optimizers, as signatures. The config decides where an optimizer runs."""

from typing import Any

import torch

from zerocore.optim.adam import FusedAdam


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        adamw_mode: bool = False,  # accelerate passes it to each of these classes.
    ) -> None:
        super().__init__(model_params, lr, eps=eps, weight_decay=weight_decay)
