"""DeepSpeed's optimizers, as signatures. The config decides where an optimizer runs."""

from typing import Any

import torch

from zerocore.errors import UnsupportedError
from zerocore.optim.adam import FusedAdam
from zerocore.optim.lamb import Lamb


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


class FusedLamb(Lamb):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if max_grad_norm or amsgrad:
            raise UnsupportedError(
                "FusedLamb has neither amsgrad nor max_grad_norm. Leave them out, and clip with "
                "the config's gradient_clipping."
            )
        settings = lr, bias_correction, betas, eps, eps_inside_sqrt, weight_decay
        super().__init__(params, *settings, max_coeff=max_coeff, min_coeff=min_coeff)
