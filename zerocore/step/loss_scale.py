"""The loss scale, which keeps small fp16 gradients from vanishing."""

from dataclasses import dataclass, field
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.config import Config


def autocast_dtype(config: Config) -> torch.dtype | None:
    """The dtype that forward runs in under `torch_autocast`, or None if that is off."""
    autocast = config.torch_autocast
    if not autocast.enabled:
        return None
    if autocast.dtype:
        return getattr(torch, autocast.dtype)
    return torch.get_autocast_dtype(get_accelerator().device().type)


@dataclass
class LossScaler:
    """A scale that halves on overflow and doubles after `window` clean steps, if it is dynamic."""

    scale: float = 1.0
    dynamic: bool = False
    window: int = 1000
    minimum: float = 1.0
    hysteresis: int = 1  # The scale first halves at this many overflows.
    consecutive_hysteresis: bool = False  # Whether a clean step forgives earlier overflows.
    overflows_left: int = field(init=False)
    clean_steps: int = field(init=False, default=0)
    steps: int = field(init=False, default=0)  # In this process; checkpoints do not keep it.

    def __post_init__(self) -> None:
        self.overflows_left = self.hysteresis

    @classmethod
    def from_config(cls, config: Config) -> "LossScaler":
        """The scaler that the precision calls for; a constant 1 unless that is fp16."""
        fp16 = config.fp16
        if fp16.enabled and fp16.loss_scale:
            return cls(float(fp16.loss_scale))
        if fp16.enabled:
            return cls(
                2.0**fp16.initial_scale_power,
                dynamic=True,
                window=fp16.loss_scale_window,
                minimum=float(fp16.min_loss_scale),
                hysteresis=fp16.hysteresis,
                consecutive_hysteresis=fp16.consecutive_hysteresis,
            )
        if autocast_dtype(config) == torch.float16:
            return cls(2.0**16, dynamic=True, window=2000, minimum=2.0**-24)
        return cls()

    @property
    def is_active(self) -> bool:
        """Whether a loss has to be scaled before backward."""
        return self.dynamic or self.scale != 1

    @property
    def is_exhausted(self) -> bool:
        """Whether the next overflow would have to lower a scale that is at its minimum."""
        return self.dynamic and self.overflows_left <= 1 and self.scale <= self.minimum

    def update(self, overflow: bool) -> None:
        """Move on by one optimizer step."""
        self.steps += 1
        if not self.dynamic:
            return
        if overflow:
            self.clean_steps = 0
            if self.overflows_left > 1:
                self.overflows_left -= 1
            else:
                self.scale = max(self.scale / 2, self.minimum)
            return
        grow = self.clean_steps > 0 and self.clean_steps % self.window == 0
        if grow:
            self.scale *= 2
        if grow or self.consecutive_hysteresis:
            self.overflows_left = self.hysteresis
        self.clean_steps += 1

    def state_dict(self) -> dict[str, Any]:
        """What changes during training."""
        return {name: getattr(self, name) for name in ("scale", "overflows_left", "clean_steps")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a dynamic scale. A static one stays what the config says."""
        if self.dynamic:
            for name in self.state_dict():
                setattr(self, name, state[name])
