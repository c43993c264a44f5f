"""Adam's moments in 8 bits.

Note [8-bit moments]
--------------------
A *code* is a small float with four bits of exponent. The first moment's is an int8, with a sign bit
and three bits of mantissa; the second moment's is a uint8, with four. Each *block* of 16 elements
has a *scale*: the biased fp32 exponent that its codes' exponents count from, such that its largest
value has the top one. A magnitude of 0 is zero. A first moment that is too small for its block
becomes zero, and a second moment the smallest code, so neither can make an update larger.

Scales are powers of two, so a new scale adds no error, and decoded values encode to themselves.
That lets checkpoints hold fp32. Parameters and shards start on multiples of the block, so a block
has the same elements on any number of ranks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from zerocore.op_builder.rounding import BLOCK, rounded_magnitude

#: Of the first and the second moment.
CODE_DTYPES = (torch.int8, torch.uint8)
_TOP_EXPONENT = 15
# Elements at a time. On the host the temporaries stay in cache; on a GPU the launches are few.
_HOST_PIECE, _DEVICE_PIECE = 1 << 17, 1 << 22


class Quantized(NamedTuple):
    """Flat tensors; see Note [8-bit moments]."""

    codes: Tensor  # int8 or uint8.
    scales: Tensor  # uint8, one for each block. The last block may be short.

    def cut(self, start: int, stop: int) -> "Quantized":
        """Views of some elements. `start` is a multiple of the block."""
        assert start % BLOCK == 0
        return Quantized(self.codes[start:stop], self.scales[start // BLOCK : -(-stop // BLOCK)])

    def decode(self) -> Tensor:
        """The values in fp32, in new memory."""
        values = torch.empty_like(self.codes, dtype=torch.float32)
        for piece, (codes, scales) in self._pieces(values):
            wide = _in_blocks(codes.int())
            sizes = wide & (1 << 4 + self._mantissa) - 1
            bits = (sizes << 23 - self._mantissa) + (scales.int()[:, None] << 23)
            bits = (bits | wide & -(2**31)) * sizes.sign()
            piece.copy_(bits.view(torch.float32).view(-1)[: len(piece)])
        return values

    def write(self, values: Tensor, noise: Tensor | None = None) -> None:
        """Set both tensors. They round to the nearest, or stochastically with `noise`."""
        mantissa, start = self._mantissa, 0
        for piece, (codes, scales) in self._pieces(values):
            piece, stop = piece.to(codes.device, torch.float32), start + len(piece)
            own_noise = None if noise is None else noise[start:stop]
            sizes, start = _in_blocks(rounded_magnitude(piece, 23 - mantissa, own_noise)), stop
            lowest = ((sizes.amax(1, keepdim=True) >> mantissa) - _TOP_EXPONENT).clamp_(min=0)
            wide = sizes - (lowest << mantissa)
            if codes.is_signed():
                wide = wide.clamp_(min=0) | _in_blocks(piece.view(torch.int32) >> 31 << 7)
            else:
                wide = wide.maximum(sizes.sign())
            codes.copy_(wide.view(-1)[: len(codes)])
            scales.copy_(lowest.view(-1))

    @property
    def _mantissa(self) -> int:
        return 3 if self.codes.is_signed() else 4

    def _pieces(self, values: Tensor) -> Iterator[tuple[Tensor, "Quantized"]]:
        length = _HOST_PIECE if self.codes.is_cpu else _DEVICE_PIECE
        for start in range(0, len(self.codes), length):
            yield values[start : start + length], self.cut(start, start + length)


def _in_blocks(flat: Tensor) -> Tensor:
    return (pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK)
