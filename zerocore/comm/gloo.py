"""The collectives of CPU ranks, where each pass over a buffer counts.

gloo's reduce-scatter is an all-reduce of a copy, and its all-gather fills a copy too. Its
broadcasts and all-to-alls work in place, but queue for two threads, and then often use a link one
way at a time. So these three are made of sends and receives, all posted at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zerocore.comm.collectives import Collectives, Handle, Work, as_bytes
from zerocore.comm.gradient_buffer import GradientBuffer, are_replicas
from zerocore.comm.traffic import counted
from zerocore.op_builder import Part

_LONG_BYTES = 2**16
# gloo stops reading a socket for good if the buffer of a posted receive has been freed.
_unfinished: set["_Transfers"] = set()


class _Transfers:
    """Sends and receives, by the peer's index in the group. They are matched in posting order."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
    ) -> None:
        index, size = group.rank(), group.size()
        self._works: list[Work] = []
        self._error: RuntimeError | None = None
        _unfinished.add(self)
        try:
            for distance in range(1, size):  # So that the ranks do not all begin with the same one.
                if (source := (index + distance) % size) in receives:
                    self._works += [group.recv([m], source, 0) for m in _messages(receives[source])]
                if (target := (index - distance) % size) in sends:
                    self._works += [group.send([m], target, 0) for m in _messages(sends[target])]
        except RuntimeError as error:  # A peer has gone, which `Handle.wait` puts into words.
            self._error = error

    def wait(self) -> None:
        if self._error is not None:
            raise self._error
        while self._works:  # A second wait for one of them would never return.
            work = self._works.pop()
            work.wait()
        _unfinished.discard(self)


def _messages(buffer: torch.Tensor) -> list[torch.Tensor]:
    """If a peer dies, gloo fails every receive but the one that it is in the middle of.

    So a long buffer's last byte is a message of its own, which `wait` asks for first.
    """
    data = as_bytes(buffer)
    return [data] if len(data) < _LONG_BYTES else [data[:-1], data[-1:]]


class GlooCollectives(Collectives):
    """A reduce-scatter gives each rank every sender's part of its shard, in the order of ranks."""

    @counted
    def all_gather_into(self, output: torch.Tensor, shard: torch.Tensor) -> Handle[torch.Tensor]:
        if self._process_group is None:
            return Handle(output)
        parts = dict(enumerate(output.view(self.size, shard.numel())))
        work = _Transfers(self._process_group, dict.fromkeys(parts, shard), parts)
        if parts[self.index].data_ptr() != shard.data_ptr():
            parts[self.index].copy_(shard)
        return Handle(output, work, None, self.order.channel)

    def gradient_buffer(
        self, spans: Sequence[range], shards: Sequence[range], dtype: torch.dtype
    ) -> GradientBuffer:
        unsent = unsent_range(shards, self.index)
        return GradientBuffer(spans, shards, dtype, self.empty, unsent, on_host=True)

    @counted
    def reduce_scatter(
        self, buffer: GradientBuffer, is_packed: bool, senders: Mapping[int, Any]
    ) -> Handle[list[Part]]:
        if not buffer.unsent:
            return super().reduce_scatter(buffer, is_packed, senders)
        me, length, dtype = self.order.rank, len(buffer.unsent), buffer.dtype
        packed, own = buffer.take() if is_packed else (None, None)
        if self._process_group is None:
            return Handle(self._with_own_part([], own, senders))

        peers = [index for index, rank in enumerate(self.ranks) if rank != me]
        sends = {}
        if me in senders:
            if packed is None:  # A sender may have no gradient, or none outside its own shard.
                packed = self.empty(buffer.numel, dtype).zero_()
            starts = (start_in_buffer(buffer.shards[index], buffer.unsent) for index in peers)
            sends = {i: packed[at : at + length] for i, at in zip(peers, starts, strict=True)}
        receives = {i: self.empty(length, dtype) for i in peers if self.ranks[i] in senders}
        work = _Transfers(self._process_group, sends, receives)
        parts = self._with_own_part([*receives.values()], own, senders)
        return Handle(parts, work, packed, self.order.channel)

    @counted
    def all_to_all(
        self,
        output: torch.Tensor,
        source: torch.Tensor,
        output_sizes: list[int],
        source_sizes: list[int],
    ) -> Handle[torch.Tensor]:
        assert self._process_group is not None and not source_sizes[self.index]
        sends, receives = (
            {index: run for index, run in enumerate(buffer.split(sizes)) if len(run)}
            for buffer, sizes in ((source, source_sizes), (output, output_sizes))
        )
        work = _Transfers(self._process_group, sends, receives)
        return Handle(output, work, source, self.order.channel)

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
