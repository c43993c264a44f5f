"""The process's coordinators and groups, made once and shared by all its engines."""

import atexit
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm.channel import Channel
from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Group
from zerocore.comm.host_group import HostGroup
from zerocore.comm.same_host import HostLink, SameHostGroup, link_host
from zerocore.comm.shutdown import let_gloo_finish
from zerocore.comm.world import init_distributed, new_private_group, ranks_of, select_device
from zerocore.errors import RankLostError, RankMismatchError

Ranks = tuple[int, ...]

# How long an exiting rank waits for a peer's next request. An exit hook cannot see the exit
# code, so a longer wait would hold up a job that is failing.
_EXIT_PATIENCE_SECONDS = 5.0


class Fabric:
    """Hands out the means to talk to any set of ranks.

    torch.distributed needs every rank of the job present to make a group, so `coordinators` and
    `groups` are collective over the whole job; each rank names the sets that it belongs to.
    """

    def __init__(self) -> None:
        self.default_group = dist.group.WORLD
        self._pid = os.getpid()
        self._made: dict[tuple[Ranks, str], dist.ProcessGroup] = {}
        self._coordinators: dict[Ranks, Coordinator] = {}
        self._links: dict[Ranks, HostLink | None] = {}
        self._serving_at_exit: list[Coordinator] = []
        atexit.register(let_gloo_finish)  # Hooks run in reverse, so this follows `_meet_at_exit`.
        everyone = ranks_of(None)
        self._make_process_groups([everyone], "messages")
        self.world = self._coordinator(everyone)

    def coordinators(self, wanted: Iterable[Ranks]) -> dict[Ranks, Coordinator]:
        """The coordinator of each set of ranks."""
        wanted = self._agree_and_make(wanted, "messages")
        return {ranks: self._coordinator(ranks) for ranks in wanted}

    def groups(self, wanted: Iterable[Ranks], link: HostLink | None = None) -> dict[Ranks, Group]:
        """A group for each set of ranks, on shared memory if `link` offers it."""
        groups: dict[Ranks, Group] = {}
        for ranks in self._agree_and_make(wanted, "buffers"):
            process_group = self._made.get((ranks, "buffers"))
            if link is not None and link.arenas:
                groups[ranks] = SameHostGroup(ranks, process_group, link.arenas)
            elif get_accelerator().device().type == "cpu":
                groups[ranks] = HostGroup(ranks, process_group)
            else:
                groups[ranks] = Group(ranks, process_group)
        return groups

    def choose_transport(self, coordinator: Coordinator, same_host: bool) -> HostLink | None:
        """Switch the coordinator to pipes if that is wanted and possible, and else to gloo."""
        if coordinator.channel is None:
            return None
        if same_host and coordinator.ranks not in self._links:
            on_host = get_accelerator().device().type == "cpu"
            self._links[coordinator.ranks] = link_host(coordinator, share_memory=on_host)
        link = self._links[coordinator.ranks] if same_host else None
        coordinator.channel.pipes = link.pipes if link else None
        return link

    def serve_at_exit(self, coordinator: Coordinator) -> None:
        """Let peers finish a forward that needs this rank's weights after its script has ended."""
        if not self._serving_at_exit:
            atexit.register(self._meet_at_exit)
        if coordinator not in self._serving_at_exit:
            self._serving_at_exit.append(coordinator)

    def _meet_at_exit(self) -> None:
        crashed = hasattr(sys, "last_value")
        if crashed or os.getpid() != self._pid or dist.group.WORLD is not self.default_group:
            return
        for coordinator in self._serving_at_exit:
            with suppress(RankLostError, RankMismatchError):  # The peers report a mismatch.
                coordinator.meet("exit", timeout=_EXIT_PATIENCE_SECONDS)

    def _agree_and_make(self, wanted: Iterable[Ranks], purpose: str) -> list[Ranks]:
        mine = sorted(set(wanted))
        by_rank = self.world.meet("initialize", mine)
        self._make_process_groups(sorted(set().union(*by_rank.values())), purpose)
        return mine

    def _make_process_groups(self, rank_sets: Iterable[Ranks], purpose: str) -> None:
        accelerator = get_accelerator()
        backend = "gloo" if purpose == "messages" else accelerator.communication_backend_name()
        for ranks in rank_sets:
            if len(ranks) > 1 and (ranks, purpose) not in self._made:
                self._made[ranks, purpose] = new_private_group(ranks, backend)

    def _coordinator(self, ranks: Ranks) -> Coordinator:
        if ranks not in self._coordinators:
            channel = Channel(ranks, self._made[ranks, "messages"]) if len(ranks) > 1 else None
            self._coordinators[ranks] = Coordinator(ranks, channel)
        return self._coordinators[ranks]


_fabric: Fabric | None = None


def get_fabric() -> Fabric:
    """This process's fabric. The first call joins the job, and all ranks must make it."""
    global _fabric
    init_distributed()
    if _fabric is None or _fabric.default_group is not dist.group.WORLD:
        select_device()
        _fabric = Fabric()
    return _fabric
