"""The loop that the plain optimizers share."""

from collections.abc import Callable
from typing import Any

import torch


class PerTensorOptimizer(torch.optim.Optimizer):
    """Updates each parameter that has a gradient, by itself."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, param.grad, group)
        return loss

    def _update(self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        raise NotImplementedError
