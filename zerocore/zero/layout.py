"""Where each element lives. Pure integer arithmetic.

Note [Shards]
-------------
A *bucket* is a flat buffer with parameters end to end. Each rank has three nested ranges of it:

* The *unsharded* bucket: all of it, which forward and backward need.
* The *parameter shard*: the weights that stay on this rank between uses. Below stage 3 that is all.
* The *optimizer shard*: the elements that this rank updates, so that it has their gradient, master
  weights and optimizer state. At stage 0 that is all.

Ranks with different parameter shards all-gather them to unshard the bucket. *Replicas*, which have
the same parameter shard, all-gather their optimizer shards of it after an update.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

#: Parameters and shards start on multiples of this many elements, for vector loads, and so
#: that no block of an 8-bit moment is cut; see Note [8-bit moments].
ALIGNMENT = 16
#: A shard of at least `LARGE_SHARD` elements is a whole number of pages, so that it can be mapped.
PAGE, LARGE_SHARD = 2048, 2**17


@dataclass(frozen=True)
class Sharding:
    """How a bucket is cut among `ranks`; see Note [Shards]."""

    ranks: tuple[int, ...]
    param_shards: int  # Divides optimizer_shards.
    optimizer_shards: int  # Divides the number of ranks. Between 1 and that, it is MiCS.
    reshards: bool = False  # Whether parameters are empty between uses.

    def param_shard(self, numel: int, rank: int) -> range:
        """The weights that stay on `rank`."""
        return _part(range(numel), self.param_shards, self._position(rank)[1])

    def optimizer_shard(self, numel: int, rank: int) -> range:
        """The elements that `rank` updates."""
        parts = self.optimizer_shards // self.param_shards
        return _part(self.param_shard(numel, rank), parts, self._position(rank)[0] % parts)

    def unshard_ranks(self, rank: int) -> tuple[int, ...]:
        """The ranks whose parameter shards make up the bucket."""
        first = self._position(rank)[0] * self.param_shards
        return self.ranks[first : first + self.param_shards]

    def replica_ranks(self, rank: int) -> tuple[int, ...]:
        """The ranks whose optimizer shards make up the parameter shard of `rank`."""
        return self.state_ranks(rank)[self._position(rank)[1] :: self.param_shards]

    def state_ranks(self, rank: int) -> tuple[int, ...]:
        """The ranks whose optimizer shards make up the bucket."""
        first = self._indices[rank] // self.optimizer_shards * self.optimizer_shards
        return self.ranks[first : first + self.optimizer_shards]

    def reduce_ranks(self, rank: int) -> tuple[int, ...]:
        """Those that add their gradients in backward: by a reduce-scatter, or an all-reduce."""
        return self.ranks if self.optimizer_shards == 1 else self.state_ranks(rank)

    def ranks_across_groups(self, rank: int) -> tuple[int, ...]:
        """One of each set of `reduce_ranks`, all with the optimizer shard of `rank`."""
        return (rank,) if self.optimizer_shards == 1 else self.holders(rank, self.optimizer_shards)

    def holders(self, rank: int, shards: int) -> tuple[int, ...]:
        """All ranks with the same shard as `rank`, given `param_shards` or `optimizer_shards`."""
        return self.ranks[self._indices[rank] % shards :: shards]

    def _position(self, rank: int) -> tuple[int, int]:
        """Which set of `unshard_ranks` the rank is in, and where in it."""
        return divmod(self._indices[rank], self.param_shards)

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {rank: index for index, rank in enumerate(self.ranks)}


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


def _part(span: range, parts: int, index: int) -> range:
    length = len(span) // parts
    return span[index * length : (index + 1) * length]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
