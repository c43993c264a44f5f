"""fp32 master weights, stored as the bf16 weights and what rounding took from them.

Note [Split master]
-------------------
bf16 is the top half of fp32. So as integers, a master's bits are its weight's plus a *remainder*
from -0x8000 to 0x8000. Both ends occur, since ties round to even, and that is one value too many
for an int16. It holds the master's low half, which reads -0x8000 at either end. There, a set
bit in *ties* says that it stands for 0x8000. Under any other remainder the bit means nothing.

Wherever the sum does not round to the weight, the master is the weight. So a weight may be
overwritten with any value, 0 and Inf included.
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
        assert start % 8 == 0
        ties = self.ties[start // 8 : -(-stop // 8)]
        return SplitMaster(self.weight[start:stop], self.remainder[start:stop], ties)

    def join(self) -> Tensor:
        """The master weights, in new memory beside the remainder."""
        master = torch.empty_like(self.remainder, dtype=torch.float32)
        for piece, (weight, remainder, ties) in self._pieces(master):
            # Only -0x8000 is negative and stays so when negated. On the host, `==` is slower.
            carries = ((remainder & -remainder) >> 15) & _unpack(ties)[: len(piece)]
            piece.copy_(weight).view(torch.int32).add_(remainder).add_(carries, alpha=0x10000)
            follow_edits(piece, weight)
        return master

    def write(self, master: Tensor) -> None:
        """Set all three tensors from these master weights."""
        for piece, (weight, remainder, ties) in self._pieces(master):
            piece = piece.to(remainder.device, torch.float32)
            bits, flags = piece.view(torch.int32), ties.new_zeros(8 * len(ties), dtype=torch.bool)
            weight.copy_(piece)
            remainder.copy_(bits)
            torch.eq(bits & 0x1FFFF, 0x8000, out=flags[: len(piece)])
            ties.copy_(_pack(flags))

    def _pieces(self, master: Tensor) -> Iterator[tuple[Tensor, "SplitMaster"]]:
        length = _HOST_PIECE if self.remainder.is_cpu else _DEVICE_PIECE
        for start in range(0, len(self.remainder), length):
            yield master[start : start + length], self.cut(start, start + length)


def follow_edits(master: Tensor, weight: Tensor) -> None:
    """Set `master` to `weight` wherever it no longer rounds to it."""
    weight = weight.to(master.device)  # `offload_states` may have parted them.
    rounded = master.to(weight.dtype)
    # Edits are rare and `where` is slow on the host. On a device the test would be a wait.
    if master.device.type != "cpu" or not torch.equal(weight, rounded):
        torch.where(weight != rounded, weight, master, out=master)


# These two treat eight flags as one little-endian int64, which one product moves all at once.


def _pack(flags: Tensor) -> Tensor:
    return (flags.view(torch.int64) * 0x0102040810204080 >> 56).byte()


def _unpack(packed: Tensor) -> Tensor:
    own_bits = packed.long() * 0x0101010101010101 & (0x8040201008040201 - 2**64)
    return own_bits.view(torch.uint8).clamp_(max=1)
