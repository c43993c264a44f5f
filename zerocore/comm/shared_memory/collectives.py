"""The collectives of CPU ranks that read each other's buffers in place.

A buffer must not change while a peer may read it. Gradients are read in the round that announces
them, and shards change only inside `writing_shards`, during an update, or as Note [Writes between
passes] says.
"""

import mmap
import os
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from zerocore.comm.collectives import Collectives, Handle
from zerocore.comm.gloo import GlooCollectives, start_in_buffer, unsent_range
from zerocore.comm.gradient_buffer import GradientBuffer
from zerocore.comm.order import Order
from zerocore.comm.shared_memory.arena import map_end_to_end, own_arena, view
from zerocore.comm.shared_memory.link import HostLink
from zerocore.comm.traffic import counted
from zerocore.comm.world import Ranks
from zerocore.op_builder import Part, ops_for
from zerocore.torch_internals import has_views


@dataclass
class _Registered:
    buffer: torch.Tensor
    name: tuple[Ranks, Hashable]  # The same on all ranks.
    owner: weakref.ref[Collectives]
    offsets: dict[int, int]  # Of each rank's buffer of the same name, in its arena.
    mapped: torch.Tensor | None = None  # All of them end to end, copy-on-write.


# By address. Peers may read these at any time, so those of an engine that was never closed stay
# until the next registration finds that all ranks have dropped it.
_registered: dict[int, _Registered] = {}


def _part_mappings_from_shards() -> None:
    """A forked child must not see the shards change under a bucket that is unsharded now."""
    for registered in _registered.values():
        if registered.mapped is not None and has_views(registered.mapped):
            registered.mapped.view(torch.uint8).numpy()[:: mmap.PAGESIZE] += 0
            registered.mapped = None


os.register_at_fork(before=_part_mappings_from_shards)


class SharedMemoryCollectives(GlooCollectives):
    """It adds in the same order as over gloo, and so gives the same bits."""

    is_one_sided = True
    name = "shared memory"

    def __init__(
        self,
        order: Order,
        process_groups: Mapping[Ranks, dist.ProcessGroup],
        link: HostLink,
    ) -> None:
        super().__init__(order, process_groups)
        self._arenas, self.passes = link.arenas, link.passes
        self._addresses: list[int] = []

    def through_backend(self) -> Collectives:
        return GlooCollectives(self.order, self._process_groups).subgroup(self.ranks)

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return own_arena().empty(numel, dtype)

    @counted
    def all_gather(self, shard: torch.Tensor, reuse: bool = False) -> Handle[torch.Tensor]:
        if self.is_alone:
            return Handle(shard)
        registered = _registered[shard.data_ptr()]
        offsets = [registered.offsets[rank] for rank in self.ranks]
        if registered.mapped is None or not reuse:  # An edited page no longer follows its shard.
            parts = [(self._arenas[r], at) for r, at in zip(self.ranks, offsets, strict=True)]
            registered.mapped = map_end_to_end(parts, len(shard), shard.dtype)
        if registered.mapped is not None:
            return Handle(registered.mapped)
        return self._read(self.empty(self.size * len(shard), shard.dtype), shard, offsets)

    @counted
    def all_gather_into(self, output: torch.Tensor, shard: torch.Tensor) -> Handle[torch.Tensor]:
        """`output` is registered, and `shard` is this rank's part of it."""
        if self.is_alone:
            return Handle(output)
        starts = _registered[output.data_ptr()].offsets
        offsets = [starts[rank] + index * shard.nbytes for index, rank in enumerate(self.ranks)]
        return self._read(output, shard, offsets)

    def describe(self, buffer: GradientBuffer) -> Any:
        return own_arena().offset_of(buffer.flat)

    @counted
    def reduce_scatter(
        self, buffer: GradientBuffer, is_packed: bool, senders: Mapping[int, Any]
    ) -> Handle[list[Part]]:
        shard, me, dtype = buffer.shards[self.index], self.order.rank, buffer.dtype
        packed, own = buffer.take() if is_packed else (None, None)
        if not self.is_alone:
            self.order.keep_until_next_round(packed)
        parts: list[Part] = []
        for index, rank in enumerate(self.ranks):
            if rank in senders and not (rank == me and buffer.unsent):
                start = start_in_buffer(shard, unsent_range(buffer.shards, index))
                offset = senders[rank] + start * dtype.itemsize
                parts.append(view(self._arenas[rank].memory, offset, len(shard), dtype))
        return Handle(self._with_own_part(parts, own, senders), input=packed)

    def register_shards(self, call: str, shards: Mapping[Hashable, torch.Tensor]) -> None:
        mine = {name: own_arena().offset_of(shard) for name, shard in shards.items()}
        alive = [each.name for each in _registered.values() if each.owner() is not None]
        reports = self.order.all_gather_object(call, (mine, alive))
        by_rank = {rank: theirs for rank, (theirs, _) in reports.items()}
        self.unregister_shards()
        in_use = {name for _, names in reports.values() for name in names}
        for address, each in list(_registered.items()):
            if each.name[0] == self.order.ranks and each.name not in in_use:
                del _registered[address]
        for name, shard in shards.items():
            offsets = {rank: theirs[name] for rank, theirs in by_rank.items() if name in theirs}
            _registered[shard.data_ptr()] = _Registered(
                shard, (self.order.ranks, name), weakref.ref(self), offsets
            )
            self._addresses.append(shard.data_ptr())

    @contextmanager
    def writing_shards(self, call: str) -> Iterator[None]:
        self.barrier(call)
        own_arena().drop_snapshot()
        yield
        self.barrier(call)

    reading_shards = writing_shards

    def trim(self) -> None:
        own_arena().trim()

    def unregister_shards(self) -> None:
        while self._addresses:
            del _registered[self._addresses.pop()]

    def _read(
        self, output: torch.Tensor, shard: torch.Tensor, offsets: list[int]
    ) -> Handle[torch.Tensor]:
        parts = output.view(self.size, len(shard))
        for rank, offset, part in zip(self.ranks, offsets, parts, strict=True):
            if part.data_ptr() != shard.data_ptr():
                # Faster than `copy_`. As fp32 it keeps every bit, even of packed bytes and NaNs.
                words = part.view(torch.float32)
                theirs = view(self._arenas[rank].memory, offset, len(words), words.dtype)
                ops_for(self.device).accumulate(words, [theirs], True)
        return Handle(output)
