"""The overflow policy: the only place that decides to apply or skip a step, and how to clip it."""

import math
from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "fp16", "bf16"]

_CLIP_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


@dataclass(frozen=True)
class Verdict:
    """What to do with a step's gradients."""

    apply: bool
    norm: float  # Unscaled and unclipped; Inf or NaN if a gradient is.
    multiplier: float  # Unscales and clips. Always finite.

    @property
    def finite(self) -> bool:
        """Whether all gradients were."""
        return math.isfinite(self.norm)


def overflow_policy(
    scaled_norm: float,
    loss_scale: float,
    max_norm: float,
    precision: Precision,
    check_bf16_overflow: bool = True,
) -> Verdict:
    """Judge a step by the global norm of its loss-scaled gradients. `max_norm` 0 never clips.

    | Precision          | Finite norm    | Inf or NaN       |
    |--------------------|----------------|------------------|
    | fp32, fp16, bf16   | apply, clipped | skip             |
    | bf16, not checking | apply, clipped | apply, unclipped |
    """
    norm = scaled_norm / loss_scale
    if not math.isfinite(norm):
        opted_out = precision == "bf16" and not check_bf16_overflow
        return Verdict(apply=opted_out, norm=norm, multiplier=1 / loss_scale)
    shrink = max(1.0, (norm + _CLIP_EPSILON) / max_norm) if max_norm > 0 else 1.0
    return Verdict(apply=True, norm=norm, multiplier=1 / (loss_scale * shrink))
