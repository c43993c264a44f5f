"""Where each element lives. Pure integer arithmetic.

Note [Three ranges]
-------------------
A bucket is a flat buffer with parameters end to end. Each rank has three nested ranges of it:

* *whole*: all of it, which forward and backward need.
* *kept*: the weights that stay on this rank between uses. Below stage 3 that is the whole.
* *owned*: the elements that this rank updates, so that it has their gradient, master copy and
  optimizer state. At stage 0 that is the whole.

Ranks that keep different ranges form a *gather group*; ranks that keep the same range but own
different parts of it form a *refresh group*, and exchange those parts after an update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: Parameters and shards start on multiples of this many elements, for vector loads.
ALIGNMENT = 16
#: A shard of at least `LARGE_SHARD` elements is a whole number of pages, so that it can be mapped.
PAGE, LARGE_SHARD = 2048, 2**17


@dataclass(frozen=True)
class Sharding:
    """How a bucket is cut among `ranks`; see Note [Three ranges]."""

    ranks: tuple[int, ...]
    weight_shards: int  # Divides state_shards.
    state_shards: int  # 1, or the number of ranks.
    releases: bool = False  # Whether parameters are empty between uses.

    def kept(self, numel: int, rank: int) -> range:
        """The weights that stay on `rank`."""
        return _part(range(numel), self.weight_shards, self._position(rank)[1])

    def owned(self, numel: int, rank: int) -> range:
        """The elements that `rank` updates."""
        parts = self.state_shards // self.weight_shards
        return _part(self.kept(numel, rank), parts, self._position(rank)[0] % parts)

    def gather_ranks(self, rank: int) -> tuple[int, ...]:
        """The ranks whose kept ranges make up the whole."""
        first = self._position(rank)[0] * self.weight_shards
        return self.ranks[first : first + self.weight_shards]

    def refresh_ranks(self, rank: int) -> tuple[int, ...]:
        """The ranks whose owned ranges make up the range that `rank` keeps."""
        if self.state_shards == 1:
            return (rank,)
        return self.ranks[self._position(rank)[1] :: self.weight_shards]

    def _position(self, rank: int) -> tuple[int, int]:
        """Which gather group the rank is in, and where in it."""
        return divmod(self.ranks.index(rank), self.weight_shards)


@dataclass(frozen=True)
class Layout:
    """One bucket: which of the given tensors it holds, where, and its length with padding."""

    members: range
    spans: tuple[range, ...]
    numel: int


def lay_out(sizes: Sequence[int], limit: int, shards: int) -> list[Layout]:
    """Pack tensors, in order, into buckets that can be cut into `shards` aligned parts.

    The tensors of a bucket end at or before `limit`, unless it has only one.
    """
    layouts: list[Layout] = []
    spans: list[range] = []

    def close(stop: int) -> None:
        end = max(spans[-1].stop, 1)
        numel = _round_up(end, shards * (PAGE if end >= shards * LARGE_SHARD else ALIGNMENT))
        layouts.append(Layout(range(stop - len(spans), stop), tuple(spans), numel))
        spans.clear()

    for index, size in enumerate(sizes):
        start = _round_up(spans[-1].stop, ALIGNMENT) if spans else 0
        if spans and start + size > limit:
            close(index)
            start = 0
        spans.append(range(start, start + size))
    if spans:
        close(len(sizes))
    return layouts


def overlap(first: range, second: range) -> tuple[slice, slice]:
    """The elements that two ranges share, as a slice into each. It may be empty."""
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    if start >= stop:
        return slice(0, 0), slice(0, 0)
    return (
        slice(start - first.start, stop - first.start),
        slice(start - second.start, stop - second.start),
    )


class Run(NamedTuple):
    """Some elements of a span, and where they start: in a hole, or in the buffer that lacks it."""

    elements: slice
    start: int
    is_in_hole: bool


def cut_around(span: range, hole: range) -> list[Run]:
    """The parts of `span` before, in and after `hole`, where it has any."""
    sides = [
        (0, hole.start, 0),
        (hole.start, hole.stop, hole.start),
        (hole.stop, span.stop, len(hole)),
    ]
    runs = []
    for side, (first, stop, shift) in enumerate(sides):
        elements = overlap(span, range(first, stop))[0]
        if elements.stop:
            runs.append(Run(elements, span.start + elements.start - shift, side == 1))
    return runs


def _part(span: range, parts: int, index: int) -> range:
    length = len(span) // parts
    return span[index * length : (index + 1) * length]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
