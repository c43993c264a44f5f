"""fp32 master weights, stored as the bf16 weights and what rounding took from them.

Note [Split master]
-------------------
bf16 is the top half of fp32. So as integers, a master's bits are its weight's plus a *remainder*
from -0x8000 to 0x8000. Both ends occur, since ties round to even, and that is one value too many
for an int16. It holds the master's low half, which reads -0x8000 at either end, and a bit in
*ties* says that the tie was rounded towards zero:

    master = (weight << 16) + remainder + (tie << 16)

Wherever that does not round to the weight, the master is the weight. So a weight may be overwritten
with any value, 0 and Inf included, and a remainder of 0 cancels its tie bit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Elements at a time. On the host the temporaries stay in cache; on a GPU the launches are few.
_HOST_PIECE, _DEVICE_PIECE = 1 << 17, 1 << 22


class SplitMaster(NamedTuple):
    """Flat tensors; see Note [Split master]. The weight may be on another device."""

    weight: Tensor  # bf16.
    remainder: Tensor  # int16.
    ties: Tensor  # uint8, with element i in bit i % 8 of byte i // 8.

    def cut(self, start: int, stop: int) -> "SplitMaster":
        """Views of some elements. `start` is a multiple of 8."""
        ties = self.ties[tie_bytes(slice(start, stop))]
        return SplitMaster(self.weight[start:stop], self.remainder[start:stop], ties)

    def join(self) -> Tensor:
        """The master weights, in new memory beside the remainder."""
        master = torch.empty_like(self.remainder, dtype=torch.float32)
        shifts = 16 - torch.arange(8, dtype=torch.int32, device=master.device)
        for piece, (weight, remainder, ties) in self._pieces(master):
            weight = weight.to(master.device)
            carries = (ties.int()[:, None] << shifts).bitwise_and_(0x10000).view(-1)
            piece.copy_(weight).view(torch.int32).add_(remainder).add_(carries[: len(piece)])
            torch.where(piece.bfloat16() == weight, piece, weight, out=piece)
        return master

    def write(self, master: Tensor) -> None:
        """Set all three tensors from these master weights."""
        device = self.remainder.device
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        for piece, (weight, remainder, ties) in self._pieces(master):
            piece = piece.to(device, torch.float32)
            bits, is_tie = piece.view(torch.int32), ties.new_zeros(len(ties), 8)
            weight.copy_(piece)
            remainder.copy_(bits)
            is_tie.view(-1)[: len(piece)] = bits & 0x1FFFF == 0x8000
            torch.sum(is_tie << shifts, 1, dtype=torch.uint8, out=ties)

    def _pieces(self, master: Tensor) -> Iterator[tuple[Tensor, "SplitMaster"]]:
        length = _HOST_PIECE if self.remainder.is_cpu else _DEVICE_PIECE
        for start in range(0, len(self.remainder), length):
            yield master[start : start + length], self.cut(start, start + length)


def tie_bytes(elements: slice) -> slice:
    """The bytes of `ties` for these elements, the first of which is a multiple of 8."""
    assert elements.start % 8 == 0
    return slice(elements.start // 8, -(-elements.stop // 8))
