"""The ops' signatures, which every implementation shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from zerocore.errors import UsageError
from zerocore.op_builder.columns import Columns
from zerocore.op_builder.rounding import BLOCK

#: A scalar that is not finite if some element of a gradient was not. `math.isfinite` reads it.
Probe = Tensor | float


class Unpacked(NamedTuple):
    """Stands for the buffer of `dtype` that `pack` would make of zeros and these arguments."""

    offsets: Sequence[int]  # Ascending.
    sources: Sequence[Tensor]
    multiplier: float
    dtype: torch.dtype

    @property
    def source_dtype(self) -> torch.dtype:
        """The first source's."""
        return self.sources[0].dtype if self.sources else self.dtype


Part = Tensor | Unpacked


class AdamSegment(NamedTuple):
    """A run of elements that share a step count: flat, contiguous tensors of one length.

    Adam rounds whatever it stores in under 32 bits as in Note [Stochastic rounding], but `weight`.
    """

    master: Tensor  # fp32, or bf16 without a `weight`. With `ties`, a bf16 `weight`'s remainder.
    grad: Tensor  # fp32, bf16 or fp16. Only read, unless it is the `result`.
    exp_avg: Tensor  # Both are fp32 or bf16. With `scales`, they are int8 and uint8 codes.
    exp_avg_sq: Tensor
    weight: Tensor | None  # The bf16 or fp16 copy of `master`, to be written.
    step: int  # Of this update, counted from 1.
    ties: Tensor | None = None  # A bit for each element; see Note [Split master].
    scales: tuple[Tensor, Tensor] | None = None  # Each moment's; see Note [8-bit moments].
    start: int = 0  # The first element's index in its parameter: a multiple of the block.
    result: Tensor | None = None  # Where an fp32 master goes, if not in place. It may be `grad`.

    def cut(self, start: int, stop: int) -> "AdamSegment":
        """Views of some elements. `start` is a multiple of the block."""

        def part(tensor: Any, covers: int = 1) -> Any:
            return None if tensor is None else tensor[start // covers : -(-stop // covers)]

        scales = self.scales and (part(self.scales[0], BLOCK), part(self.scales[1], BLOCK))
        master, grad, exp_avg, exp_avg_sq, weight = map(part, self[:5])
        rest = self.step, part(self.ties, 8), scales, self.start + start, part(self.result)
        return AdamSegment(master, grad, exp_avg, exp_avg_sq, weight, *rest)


@dataclass(frozen=True)
class AdamSettings:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # AdamW's weight decay, rather than Adam's L2 term.
    bias_correction: bool = True
    # An element of `weight` that differs from the rounded `master` was edited in place by the
    # user. With this on, the update starts from the edit; with it off, `weight` is read only
    # as part of a split master.
    adopt_weight_edits: bool = True
    # How many steps the update stands for, given the mean of their gradients. It is that much
    # longer, the moments decay as in all of them, and the second gets the mean's square that many
    # times, which for independent gradients is what one step's would be.
    steps: int = 1

    def corrections(self, step: int) -> tuple[float, float]:
        """The step size, and what the root of the second moment is divided by."""
        if step < 1:
            raise UsageError(f"Adam's steps count from 1, but a segment has step {step}.")
        if not self.bias_correction:
            return self.steps * self.lr, 1.0
        return self.steps * self.lr / (1 - self.beta1**step), (1 - self.beta2**step) ** 0.5


class Accumulate(Protocol):
    def __call__(self, total: Tensor, parts: Sequence[Part], overwrite: bool) -> Probe: ...


class Adam(Protocol):
    def __call__(
        self, segments: Sequence[AdamSegment], settings: AdamSettings, grad_multiplier: float
    ) -> None: ...


class Pack(Protocol):
    def __call__(
        self, flat: Tensor, offsets: Sequence[int], sources: Sequence[Tensor], multiplier: float
    ) -> Probe: ...


class Scale(Protocol):
    def __call__(self, tensors: Sequence[Tensor], multiplier: float) -> None: ...


@dataclass(frozen=True)
class Ops:
    """The ops for one device. reference.py defines what each computes. None waits for a GPU."""

    sum_squares: Callable[[Sequence[Tensor]], Tensor]
    scale: Scale
    adam: Adam
    accumulate: Accumulate
    pack: Pack
    columns: Columns
