"""Rounding fp32 to fewer bits without losing small changes.

Note [Stochastic rounding]
--------------------------
Rounding to the nearest value drops any change under half a spacing. A bf16 weight would ignore
small updates, and a second moment, which decays by 0.1% a step, would never decay. Adding random
bits below the last bit that is kept, then truncating, is right on average.

The bits are a hash of the step and of the element's index in its parameter. So replicas agree, the
cut across ranks makes no difference, and a checkpoint needs no generator's state. To save work,
the elements of a block get evenly spread offsets from one hash.
"""

import torch
from torch import Tensor

#: So many elements share one hash, and in 8 bits one scale.
BLOCK = 16
# Odd multipliers that fit an int32. csrc/rounding.h has those that a kernel needs.
BLOCK_FACTOR, LANE_FACTOR, _STEP_FACTOR = 0x2C1B3C6D, 0x61C88647, 0x7FEB352D
#: These make the noise of the moments independent of the master's.
MOMENT_FACTOR, MASTER_FACTOR = 0x297A2D39, 0x45D9F3B5
#: As integers, all larger magnitudes are NaN too, and adding noise could carry them into the sign.
NAN_BITS = 0x7FC00000


def noise_seed(start: int, step: int) -> int:
    """For a run of blocks that begins at element `start` of its parameter. It fits an int32."""
    return (start // BLOCK * BLOCK_FACTOR + step * _STEP_FACTOR + 2**31) % 2**32 - 2**31


def noise_for(values: Tensor, seed: int, factor: int) -> Tensor:
    """An int32 for each element, whose high bits are the random ones."""
    blocks, lanes = (
        torch.arange(count, dtype=torch.int32, device=values.device)
        for count in (-(-len(values) // BLOCK), BLOCK)
    )
    hashes = blocks * BLOCK_FACTOR + seed
    hashes = (hashes ^ hashes >> 16 & 0xFFFF) * factor
    return (hashes[:, None] + lanes * LANE_FACTOR).view(-1)[: len(values)]


def rounded_magnitude(values: Tensor, dropped: int, noise: Tensor | None) -> Tensor:
    """The bits of fp32 magnitudes, less the `dropped` lowest. Without noise, the nearest."""
    bits = (values.view(torch.int32) & 0x7FFFFFFF).clamp_(max=NAN_BITS)
    bits += 1 << dropped - 1 if noise is None else noise >> 32 - dropped & (1 << dropped) - 1
    return bits.bitwise_right_shift_(dropped)


def to_bfloat16(values: Tensor, noise: Tensor) -> Tensor:
    """fp32 values, rounded stochastically."""
    sign = values.view(torch.int32) >> 16 & -0x8000
    return (rounded_magnitude(values, 16, noise) | sign).short().view(torch.bfloat16)
