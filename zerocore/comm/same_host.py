"""The transport between ranks of one host: pipes for messages, shared memory for CPU buffers."""

import functools
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zerocore.comm.arena import Arena, ArenaFile, map_end_to_end, view
from zerocore.comm.channel import Pipes
from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Group, Transfer
from zerocore.comm.host_group import HostGroup
from zerocore.op_builder import ops_for


@dataclass(frozen=True)
class HostLink:
    """This rank's connections to peers that all share its host."""

    pipes: Pipes
    arenas: Mapping[int, ArenaFile]  # By rank. Empty if buffers are not on the host.


@functools.cache
def own_arena() -> Arena:
    """This process's arena."""
    return Arena()


def link_host(coordinator: Coordinator, share_memory: bool) -> HostLink | None:
    """Connect the coordinator's ranks, or return None on all if any cannot reach the rest."""
    identities = set(coordinator.meet("initialize", _host_identity()).values())
    if len(identities) > 1 or None in identities:
        return None

    me = coordinator.rank
    inboxes = {rank: os.pipe() for rank in coordinator.ranks if rank != me}
    try:
        arena = own_arena().descriptor if share_memory else None
    except OSError:  # Such as a limit on address space.
        arena = None
    cards = coordinator.meet("initialize", (os.getpid(), inboxes, arena))

    outgoing: dict[int, int] = {}
    arenas: dict[int, ArenaFile] = {}
    try:
        for rank, (pid, their_inboxes, their_arena) in cards.items():
            if rank != me:
                outgoing[rank] = os.open(f"/proc/{pid}/fd/{their_inboxes[me][1]}", os.O_WRONLY)
            if all(card[2] is not None for card in cards.values()):
                descriptor = os.open(f"/proc/{pid}/fd/{their_arena}", os.O_RDWR)
                arenas[rank] = ArenaFile(descriptor, mmap.mmap(descriptor, 0))
        connected = True
    except OSError:
        connected = False
    connected = all(coordinator.meet("initialize", connected).values())

    incoming = {rank: reader for rank, (reader, _) in inboxes.items()}
    # A pipe reports its writer's death only if no other writer has it open.
    unneeded = [writer for _, writer in inboxes.values()]
    if not connected:
        unneeded += [
            *incoming.values(),
            *outgoing.values(),
            *(a.descriptor for a in arenas.values()),
        ]
    for descriptor in unneeded:
        os.close(descriptor)
    return HostLink(Pipes(incoming, outgoing), arenas) if connected else None


def _host_identity() -> tuple[str, str] | None:
    """Equal in two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


class SameHostGroup(HostGroup):
    """CPU ranks that read each other's buffers in place.

    A buffer must not change while a peer may read it. Gradients are read in the round that
    announces them, and weights change only inside `Coordinator.fence`.
    """

    reads_peers_directly = True

    def __init__(
        self,
        ranks: tuple[int, ...],
        process_group: dist.ProcessGroup | None,
        arenas: Mapping[int, ArenaFile],
    ) -> None:
        super().__init__(ranks, process_group)
        self._arenas = arenas

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return own_arena().empty(numel, dtype)

    def locate(self, buffer: torch.Tensor) -> Any:
        return own_arena().offset_of(buffer)

    def start_gather(
        self, whole: torch.Tensor, shard: torch.Tensor, locations: Mapping[int, Any]
    ) -> Transfer:
        for rank, part in zip(self.ranks, whole.view(self.size, shard.numel()), strict=True):
            if part.data_ptr() != shard.data_ptr():
                # Faster than `copy_`. As fp32 it keeps every bit, even of packed bytes and NaNs.
                words = part.view(torch.float32)
                theirs = view(self._arenas[rank].memory, locations[rank], len(words), words.dtype)
                ops_for(self.device).accumulate(words, [theirs], True)
        return Transfer([whole])

    def map_shards(self, shard: torch.Tensor, locations: Mapping[int, Any]) -> torch.Tensor | None:
        parts = [(self._arenas[rank], locations[rank]) for rank in self.ranks]
        return map_end_to_end(parts, shard.numel(), shard.dtype)

    def start_reduce(
        self,
        staged: torch.Tensor | None,
        dtype: torch.dtype,
        owned: Sequence[range],
        locations: Mapping[int, Any],
    ) -> Transfer:
        span, me = owned[self.index], self.ranks[self.index]
        parts = []
        for rank in self.ranks:
            if rank in locations and not (rank == me and self.unsent(owned, me)):
                offset = locations[rank] + self._start_in_staged(span, owned, rank) * dtype.itemsize
                parts.append(view(self._arenas[rank].memory, offset, len(span), dtype))
        return Transfer(parts, source=staged)

    def through_backend(self) -> Group:
        return HostGroup(self.ranks, self._process_group)

    def trim(self) -> None:
        own_arena().trim()
