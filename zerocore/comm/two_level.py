"""A reduce-scatter of 16-bit gradients that adds across hosts in fp32.

NCCL rounds a sum at every hop of its ring, so the error grows with the job. Here only the ranks of
one host add that way. Each then has its host's sum of one shard for every host, and an all-to-all
takes these to their owners, which add them in fp32. A host sends as many bytes as in the ring.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.comm.collectives import Collectives, Handle
from zerocore.comm.order import Order
from zerocore.comm.world import Ranks
from zerocore.op_builder import Part
from zerocore.torch_internals import reduce_scatter_single


class Levels(NamedTuple):
    """This rank's peers, with itself."""

    on_host: Ranks
    across_hosts: Ranks  # Those at the same position on each host.


def find_levels(order: Order) -> Levels | None:
    """None unless the ranks lie on several hosts, in equal runs. Collective."""
    # As NCCL tells hosts apart, except that the containers of one machine count as one.
    mine = os.environ.get("NCCL_HOSTID") or Path("/proc/sys/kernel/random/boot_id").read_text()
    hosts = list(order.all_gather_object("initialize", mine).values())
    distinct = list(dict.fromkeys(hosts))
    width = len(hosts) // len(distinct)
    if len(distinct) == 1 or hosts != [host for host in distinct for _ in range(width)]:
        return None
    host, position = divmod(order.ranks.index(order.rank), width)
    return Levels(order.ranks[host * width :][:width], order.ranks[position::width])


class _Steps(NamedTuple):
    end: Event
    buffers: list[torch.Tensor]  # The training stream may reuse them only after `wait`.

    def wait(self) -> None:
        self.end.wait()


class TwoLevelCollectives(Collectives):
    """Subgroups, all-reduces and wider dtypes go the usual way."""

    def __init__(
        self,
        order: Order,
        process_groups: Mapping[Ranks, dist.ProcessGroup],
        reduce_groups: Mapping[Ranks, dist.ProcessGroup],
        levels: Levels,
    ) -> None:
        super().__init__(order, process_groups, reduce_groups)
        self._levels = levels
        self._stream = get_accelerator().Stream(priority=-1)

    def _reduce_scatter_flat(self, packed: torch.Tensor) -> Handle[list[Part]]:
        if packed.itemsize > 2 or self.size < len(self.order.ranks):
            return super()._reduce_scatter_flat(packed)
        accelerator, groups, levels = get_accelerator(), self._reduce_groups, self._levels
        width, hosts = map(len, levels)
        host_sum = packed = packed.view(hosts, width, -1).transpose(0, 1).reshape(-1)
        received = self.empty(len(packed) // width, packed.dtype)
        output = self.empty(len(packed) // self.size, torch.float32)
        if width > 1:
            host_sum = torch.empty_like(received)

        # The steps wait for each other on a stream of their own, so that backward goes on.
        self._stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(self._stream):
            if width > 1:
                on_host = groups[levels.on_host]
                reduce_scatter_single(host_sum, packed, group=on_host, async_op=True).wait()
            across = groups[levels.across_hosts]
            dist.all_to_all_single(received, host_sum, group=across, async_op=True).wait()
            torch.sum(received.view(hosts, -1), 0, dtype=output.dtype, out=output)
        steps = _Steps(self._stream.record_event(), [host_sum, received])
        return Handle([output], steps, packed, self.order.channel)
