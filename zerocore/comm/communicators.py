"""The process's orders and process groups, made once and shared by all its engines."""

import atexit
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm.channel import Channel
from zerocore.comm.collectives import Collectives
from zerocore.comm.gloo import GlooCollectives
from zerocore.comm.order import Order
from zerocore.comm.polling import Pollers
from zerocore.comm.responder import Responder
from zerocore.comm.shared_memory.collectives import SharedMemoryCollectives
from zerocore.comm.shared_memory.link import HostLink, link_host
from zerocore.comm.shutdown import let_gloo_finish
from zerocore.comm.stalls import StallWatch
from zerocore.comm.two_level import TwoLevelCollectives, find_levels
from zerocore.comm.world import (
    Ranks,
    check_world_size,
    init_distributed,
    new_private_group,
    ranks_of,
    select_device,
)
from zerocore.errors import RankLostError, RankMismatchError

# How long an exiting rank waits for a peer's next request. An exit hook cannot see the exit
# code, so a longer wait would hold up a job that is failing.
_EXIT_PATIENCE_SECONDS = 5.0


class Communicators:
    """Hands out the means to talk to any set of ranks.

    torch.distributed needs every rank of the job present to make a process group, so the methods
    that may make one are collective over the whole job. Each rank names the sets that it is in.
    """

    #: Fewer ranks need no backend. `make gpu-check` lowers this, to reach NCCL on one GPU.
    smallest_group = 2

    def __init__(self) -> None:
        self.default_group = dist.group.WORLD
        self._pid = os.getpid()
        self._gloo_groups: dict[Ranks, dist.ProcessGroup] = {}  # For messages.
        self._device_groups: dict[Ranks, dist.ProcessGroup] = {}  # For buffers.
        self._reduce_groups: dict[Ranks, dist.ProcessGroup] = {}  # For those of reduce-scatters.
        self._orders: dict[Ranks, Order] = {}
        self._links: dict[Ranks, HostLink | None] = {}
        self._serving_at_exit: list[Order] = []
        atexit.register(let_gloo_finish)  # Hooks run in reverse, so this follows `_serve_peers`.
        everyone = ranks_of(None)
        if len(everyone) >= self.smallest_group:
            self._gloo_groups[everyone] = new_private_group(everyone, "gloo")
        self._pollers = Pollers(self.default_group) if len(everyone) > 1 else None
        self._watched: list[Order] = []
        self.world = self.order(everyone)
        if self._pollers is not None:
            self.stall_watch = StallWatch(self.world, self._watched, self._pollers)

    def make_orders(self, wanted: Iterable[Ranks]) -> None:
        """Make `order` work for these sets of ranks."""
        self._make_groups(self._gloo_groups, "gloo", wanted, self.world)

    def order(self, ranks: Ranks) -> Order:
        """The one order among `ranks`."""
        if ranks not in self._orders:
            group = self._gloo_groups[ranks] if len(ranks) >= self.smallest_group else None
            store = None if group is None else group.get_group_store()
            self._orders[ranks] = order = Order(Channel(ranks, group, store))
            if self._pollers is not None and len(ranks) > 1:
                self._pollers.start("zerocore-responder", Responder(order).poll)
                self._watched.append(order)
        return self._orders[ranks]

    def collectives(
        self,
        order: Order,
        subgroups: Iterable[Ranks] = (),
        link: HostLink | None = None,
        callers: Order | None = None,
        two_level: bool = False,
    ) -> Collectives:
        """The collectives of `order` and its `subgroups`, on shared memory if `link` offers it.

        If only `callers` make the call, the whole job is needed only for a new process group.
        `two_level` lets GPUs on several hosts add across those in fp32.
        """
        accelerator, groups = get_accelerator(), self._device_groups
        backend = accelerator.communication_backend_name()
        wanted, callers = [order.ranks, *subgroups], callers or self.world
        self._make_groups(groups, backend, wanted, callers)
        if link is not None and link.arenas:
            return SharedMemoryCollectives(order, groups, link)
        if accelerator.device().type == "cpu":
            return GlooCollectives(order, groups)
        levels = find_levels(order) if two_level else None
        self._make_groups(self._reduce_groups, backend, [*wanted, *(levels or ())], callers)
        if levels is not None:
            return TwoLevelCollectives(order, groups, self._reduce_groups, levels)
        return Collectives(order, groups, self._reduce_groups)

    def choose_transport(self, order: Order, same_host: bool) -> HostLink | None:
        """Switch the order's rounds to pipes if that is wanted and possible, and else to gloo."""
        if len(order.ranks) == 1:
            return None
        if same_host and order.ranks not in self._links:
            on_host = get_accelerator().device().type == "cpu"
            self._links[order.ranks] = link_host(order, share_memory=on_host)
        link = self._links[order.ranks] if same_host else None
        order.channel.pipes = link.pipes if link else None
        return link

    def serve_at_exit(self, order: Order) -> None:
        """Let peers finish a forward that needs this rank's weights after its script has ended."""
        if not self._serving_at_exit:
            atexit.register(self._serve_peers)
        if order not in self._serving_at_exit:
            self._serving_at_exit.append(order)

    def _serve_peers(self) -> None:
        crashed = hasattr(sys, "last_value")
        if crashed or os.getpid() != self._pid or dist.group.WORLD is not self.default_group:
            return
        for order in self._serving_at_exit:
            with suppress(RankLostError, RankMismatchError):  # The peers report a mismatch.
                order.all_gather_object("exit", None, timeout=_EXIT_PATIENCE_SECONDS)

    def _make_groups(
        self,
        made: dict[Ranks, dist.ProcessGroup],
        backend: str,
        wanted: Iterable[Ranks],
        callers: Order,
    ) -> None:
        missing = {ranks for ranks in wanted if len(ranks) >= self.smallest_group} - made.keys()
        by_rank = callers.all_gather_object("initialize", missing)
        if callers is not self.world and any(by_rank.values()):
            by_rank = self.world.all_gather_object("initialize", missing)
        for ranks in sorted(set().union(*by_rank.values())):
            made[ranks] = new_private_group(ranks, backend)


_communicators: Communicators | None = None


def get_communicators() -> Communicators:
    """This process's. The first call joins the job, and all ranks must make it."""
    global _communicators
    init_distributed()
    if _communicators is None or _communicators.default_group is not dist.group.WORLD:
        check_world_size()
        select_device()
        _communicators = Communicators()
    return _communicators
