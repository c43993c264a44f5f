"""The collectives of CPU ranks, where each pass over a buffer counts.

gloo's reduce-scatter is an all-reduce of a copy, and its all-gather fills a copy too. Its
all-to-all and its broadcast work in place, so these two are made of those.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zerocore.comm.collectives import Collectives, Handle, Work, as_bytes
from zerocore.comm.gradient_buffer import GradientBuffer, are_replicas
from zerocore.op_builder import Part


class _AllOf(NamedTuple):
    works: list[Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class GlooCollectives(Collectives):
    """A reduce-scatter gives each rank every sender's part of its shard, in the order of ranks."""

    def all_gather_into(self, output: torch.Tensor, shard: torch.Tensor) -> Handle[torch.Tensor]:
        if self.is_alone:
            return Handle(output)
        parts = output.view(self.size, shard.numel())
        if parts[self.index].data_ptr() != shard.data_ptr():
            parts[self.index].copy_(shard)
        works = [
            dist.broadcast(as_bytes(part), rank, group=self._process_group, async_op=True)
            for rank, part in zip(self.ranks, parts, strict=True)
        ]
        return Handle(output, _AllOf(works), None, self.order.channel)

    def gradient_buffer(
        self, spans: Sequence[range], shards: Sequence[range], dtype: torch.dtype
    ) -> GradientBuffer:
        unsent = unsent_range(shards, self.index)
        return GradientBuffer(spans, shards, dtype, self.empty, unsent, on_host=True)

    def reduce_scatter(
        self, buffer: GradientBuffer, is_packed: bool, senders: Mapping[int, Any]
    ) -> Handle[list[Part]]:
        if not buffer.unsent:
            return super().reduce_scatter(buffer, is_packed, senders)
        me, length, dtype = self.order.rank, len(buffer.unsent), buffer.dtype
        packed, own = buffer.take() if is_packed else (None, None)
        if self.is_alone:
            return Handle(self._with_own_part([], own, senders))

        if packed is None:  # A sender may have no gradient, or none outside its own shard.
            packed = self.empty(buffer.numel if me in senders else 0, dtype).zero_()
        elif not buffer.is_in_rank_order:
            others = (shard for shard in buffer.shards if shard != buffer.unsent)
            starts = (start_in_buffer(shard, buffer.unsent) for shard in others)
            packed = torch.cat([packed[start : start + length] for start in starts])
        size = length * dtype.itemsize
        outgoing = [size if rank != me and me in senders else 0 for rank in self.ranks]
        incoming = [size if rank != me and rank in senders else 0 for rank in self.ranks]
        received = self.empty(sum(incoming) // dtype.itemsize, dtype)
        buffers = as_bytes(received), as_bytes(packed)
        work = dist.all_to_all_single(
            *buffers, incoming, outgoing, group=self._process_group, async_op=True
        )
        parts = self._with_own_part([*received.view(-1, length)], own, senders)
        return Handle(parts, work, packed, self.order.channel)

    def _with_own_part(
        self, parts: list[Part], own: Part | None, senders: Mapping[int, Any]
    ) -> list[Part]:
        if own is not None:
            parts.insert(sum(rank < self.order.rank for rank in senders), own)
        return parts


def unsent_range(shards: Sequence[range], index: int) -> range:
    """What the rank at `index` does not send: its own shard, unless its peers have the same."""
    return range(0) if are_replicas(shards) else shards[index]


def start_in_buffer(shard: range, unsent: range) -> int:
    """Where a shard lies in a gradient buffer that lacks `unsent`."""
    return shard.start - len(unsent) if shard.start >= unsent.stop else shard.start
