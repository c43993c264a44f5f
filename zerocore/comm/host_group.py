"""Moving buffers among CPU ranks, where each pass over a buffer counts.

gloo's reduce-scatter is an all-reduce of a copy, and its all-gather fills a copy too. Its
all-to-all and its broadcast work in place, so these two are made of those.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zerocore.comm.group import Group, Transfer, Work, as_bytes


class _AllOf(NamedTuple):
    works: list[Work]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


class HostGroup(Group):
    """Each owner receives its peers' parts of a sum, in the order of `ranks`, and adds its own."""

    def start_gather(
        self, whole: torch.Tensor, shard: torch.Tensor, locations: Mapping[int, Any]
    ) -> Transfer:
        parts = whole.view(self.size, shard.numel())
        if parts[self.index].data_ptr() != shard.data_ptr():
            parts[self.index].copy_(shard)
        if self.size == 1:
            return Transfer([whole])
        works = [
            dist.broadcast(as_bytes(part), rank, group=self._process_group, async_op=True)
            for rank, part in zip(self.ranks, parts, strict=True)
        ]
        return Transfer([whole], _AllOf(works))

    def unsent(self, owned: Sequence[range], rank: int) -> range:
        is_replicated = self.size > 1 and owned[0] == owned[1]
        return range(0) if is_replicated else owned[self.ranks.index(rank)]

    def start_reduce(
        self,
        staged: torch.Tensor | None,
        dtype: torch.dtype,
        owned: Sequence[range],
        locations: Mapping[int, Any],
    ) -> Transfer:
        me, length = self.ranks[self.index], len(owned[0])
        if not self.unsent(owned, me):
            return super().start_reduce(staged, dtype, owned, locations)
        if self.size == 1:
            return Transfer([])

        starts = [self._start_in_staged(s, owned, me) for s in owned if s != owned[self.index]]
        if staged is None:
            staged = self.empty(0, dtype)
        elif starts != sorted(starts):
            staged = torch.cat([staged[start : start + length] for start in starts])
        size = length * dtype.itemsize
        outgoing = [size if rank != me and me in locations else 0 for rank in self.ranks]
        incoming = [size if rank != me and rank in locations else 0 for rank in self.ranks]
        received = self.empty(sum(incoming) // dtype.itemsize, dtype)
        buffers = as_bytes(received), as_bytes(staged)
        work = dist.all_to_all_single(
            *buffers, incoming, outgoing, group=self._process_group, async_op=True
        )
        return Transfer(list(received.view(-1, length)), work, staged)

    def _start_in_staged(self, span: range, owned: Sequence[range], rank: int) -> int:
        """Where a range of the bucket lies in the buffer of `rank`, which lacks the unsent one."""
        unsent = self.unsent(owned, rank)
        return span.start - len(unsent) if span.start >= unsent.stop else span.start
