"""Going through optimizer shards on the disk a tile at a time, in bounded host memory.

Note [Tiles]
------------
A *tile* is one range of all of a bucket's buffers, in host memory. The next tiles are read, and
the last is written, while one is worked on. Weights that live on the device are downloaded with
the tile and uploaded after it, which is quicker than keeping a copy of them on the disk.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from zerocore.accelerator import get_accelerator
from zerocore.config import Config
from zerocore.op_builder import ops_for
from zerocore.op_builder.rounding import BLOCK
from zerocore.zero.disk.view import DiskView
from zerocore.zero.host_copies import host_copies
from zerocore.zero.layout import overlap
from zerocore.zero.params import Fragment
from zerocore.zero.store import GRAD, Tier

if TYPE_CHECKING:
    from zerocore.zero.bucket import Bucket
    from zerocore.zero.model import ShardedModel

# In fp32 a request is then 2 or 4 MiB, enough for a disk's full rate. CPU ranks lack memory.
_HOST_TILE, _DEVICE_TILE = 2**19, 2**20
_BUFFERS_OF_AN_UPDATE = 4


def tile_numel(config: Config, on_host: bool) -> int:
    """The most elements in a tile. No block of an 8-bit moment is cut."""
    longest = _HOST_TILE if on_host else _DEVICE_TILE
    return max(BLOCK, min(longest, config.zero_optimization.sub_group_size) // BLOCK * BLOCK)


def tiles_ahead(config: Config) -> int:
    """How many are being read, beside the one that is worked on and the one being written."""
    return max(1, config.zero_optimization.offload_optimizer.buffer_count - 2)


class Tile:
    """See Note [Tiles]."""

    def __init__(self, bucket: "Bucket", span: range, fragments: list[Fragment]) -> None:
        self.span, self.fragments, self._store = span, fragments, bucket.store
        self._shard_numel = bucket.plan.optimizer_numel
        self._arrivals: dict[str, Callable[[], torch.Tensor]] = {}
        self._tensors: dict[str, torch.Tensor] = {}

    def fetch(self, name: str) -> None:
        """Start bringing in a buffer, or the one that stands in for it."""
        if (name := self._store.resolve(name)) in self._arrivals:
            return
        shard, part = self._home(name)
        if isinstance(shard, DiskView):
            read = shard.read(part)
            self._arrivals[name] = lambda: read.finish().view(shard.dtype)
        elif self._store.tier(name) is Tier.HOST:
            self._arrivals[name] = lambda: shard[part]
        else:
            home, is_pinned = shard[part], self._store.declared[GRAD].is_pinned
            staged = get_accelerator().empty_host(len(home), home.dtype, is_pinned, True)
            downloaded = host_copies().to_host(staged, home)

            def arrive() -> torch.Tensor:
                downloaded.synchronize()
                return staged

            self._arrivals[name] = arrive

    def part(self, name: str, fragment: Fragment) -> torch.Tensor:
        """What the tile has of a fragment in one buffer."""
        if (name := self._store.resolve(name)) not in self._tensors:
            self.fetch(name)
            self._tensors[name] = self._arrivals[name]()
        here, block = self._overlap(fragment)[0], self._store.declared[name].block
        return self._tensors[name][here.start // block : -(-here.stop // block)]

    def first_element(self, fragment: Fragment) -> int:
        """Where in its parameter that part begins."""
        return fragment.elements.start + self._overlap(fragment)[1].start

    def write_back(self) -> None:
        """Start putting back the buffers that were used, but for the gradient."""
        for name, tensor in self._tensors.items():
            if name == GRAD:
                continue
            shard, part = self._home(name)
            if isinstance(shard, DiskView):
                shard.write(tensor, part.start)
            elif self._store.tier(name) is Tier.DEVICE:
                host_copies().to_device(shard[part], tensor).wait()

    def _home(self, name: str) -> tuple[torch.Tensor, slice]:
        """The optimizer shard and the tile's part of it. Slicing a `DiskView` would be slow."""
        store, block = self._store, self._store.declared[name].block
        is_whole = store.declared[name].numel * block == self._shard_numel
        part = slice(self.span.start // block, self.span.stop // block)
        return store[name] if is_whole else store.shard(name), part

    def _overlap(self, fragment: Fragment) -> tuple[slice, slice]:
        return overlap(self.span, range(fragment.in_shard.start, fragment.in_shard.stop))


def used_tiles(
    model: "ShardedModel", names: Callable[[Tile], Iterable[str]], further: int = 1
) -> Iterator[Tile]:
    """The tiles that have a gradient, with `names` read ahead. Each used fragment is in some."""
    length = tile_numel(model.config, model.device.type == "cpu")
    waiting, numel = deque[Tile](), 0
    most = further * tiles_ahead(model.config) * length
    for bucket in model.trained_buckets:
        for tile in _cut(bucket, list(bucket.used_fragments()), length):
            for name in names(tile):
                tile.fetch(name)
            waiting.append(tile)
            numel += max(len(tile.span), length // 64)  # Short ones, as on many ranks, add up.
            while numel > most:
                numel -= max(len(waiting[0].span), length // 64)
                yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def sum_squares_on_disk(model: "ShardedModel") -> float:
    """This rank's share of the square of the gradient's norm."""
    total = 0.0
    for tile in used_tiles(model, lambda _: [GRAD], further=_BUFFERS_OF_AN_UPDATE):
        # A bucket mixes parameters that tensor parallelism splits with those that it replicates.
        for copies in sorted({fragment.copies for fragment in tile.fragments}):
            parts = [tile.part(GRAD, each) for each in tile.fragments if each.copies == copies]
            total += ops_for(parts[0].device).sum_squares(parts).item() / copies
    return total


def _cut(bucket: "Bucket", fragments: Sequence[Fragment], length: int) -> Iterator[Tile]:
    members: dict[int, list[Fragment]] = {}
    for fragment in (each for each in fragments if each.numel):
        own = fragment.in_shard
        for number in range(own.start // length, -(-own.stop // length)):
            members.setdefault(number, []).append(fragment)
    shard, empty = range(bucket.plan.optimizer_numel), [f for f in fragments if not f.numel]
    for number, own_fragments in members.items():
        yield Tile(bucket, shard[number * length : (number + 1) * length], own_fragments + empty)
        empty = []
    if empty:  # They count the step all the same.
        yield Tile(bucket, range(0), empty)
