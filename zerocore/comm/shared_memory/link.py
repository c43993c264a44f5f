"""Opening the pipes and the shared memory of the other ranks of this host."""

import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from zerocore.comm.channel import Pipes
from zerocore.comm.collectives import Passes
from zerocore.comm.order import Order
from zerocore.comm.shared_memory.arena import ArenaFile, own_arena, view
from zerocore.comm.shared_memory.passes import SharedPasses


@dataclass(frozen=True)
class HostLink:
    """This rank's connections to peers that all share its host."""

    pipes: Pipes
    arenas: Mapping[int, ArenaFile]  # By rank. Empty if buffers are not on the host.
    passes: Passes


def link_host(order: Order, share_memory: bool) -> HostLink | None:
    """Connect the order's ranks, or return None on all if any cannot reach the rest."""
    identities = set(order.all_gather_object("initialize", _host_identity()).values())
    if len(identities) > 1 or None in identities:
        return None

    me = order.rank
    inboxes = {rank: os.pipe() for rank in order.ranks if rank != me}
    try:
        arena = own_arena().descriptor if share_memory else None
    except OSError:  # Such as a limit on address space.
        arena = None
    offers = order.all_gather_object("initialize", (os.getpid(), inboxes, arena))

    outgoing: dict[int, int] = {}
    arenas: dict[int, ArenaFile] = {}
    try:
        for rank, (pid, their_inboxes, their_arena) in offers.items():
            if rank != me:
                outgoing[rank] = os.open(f"/proc/{pid}/fd/{their_inboxes[me][1]}", os.O_WRONLY)
            if all(offer[2] is not None for offer in offers.values()):
                descriptor = os.open(f"/proc/{pid}/fd/{their_arena}", os.O_RDWR)
                arenas[rank] = ArenaFile(descriptor, mmap.mmap(descriptor, 0))
        connected = True
    except OSError:
        connected = False
    connected = all(order.all_gather_object("initialize", connected).values())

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
    if not connected:
        return None
    passes = _share_passes(order, arenas, incoming) if arenas else Passes()
    return HostLink(Pipes(incoming, outgoing), arenas, passes)


def _share_passes(order: Order, arenas: Mapping[int, ArenaFile], pipes: dict[int, int]) -> Passes:
    own = own_arena().empty(1, torch.int64).zero_()
    offsets = order.all_gather_object("initialize", own_arena().offset_of(own))
    positions = {rank: view(arenas[rank].memory, offsets[rank], 1, own.dtype) for rank in pipes}
    positions[order.rank] = own
    return SharedPasses(order, {rank: each.numpy() for rank, each in positions.items()}, pipes)


def _host_identity() -> tuple[str, str] | None:
    """Equal in two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
