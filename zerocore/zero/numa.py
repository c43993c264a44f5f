"""Binding a rank that offloads to the NUMA node of its device.

Linux gives a page to the node that first touches it. So the buffers follow the threads, and neither
the host's update nor the copies cross between sockets.
"""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

from zerocore.accelerator import get_accelerator
from zerocore.comm.control import Control
from zerocore.config import Config


class Place(NamedTuple):
    """Where a rank may run, and which of those cores are on its device's node."""

    host: str
    allowed: frozenset[int]
    near: frozenset[int]

    @property
    def key(self) -> tuple[str, int, int]:
        """Enough for a peer to tell whether it has the same cores."""
        return self.host, hash(self.allowed), hash(self.near)


def threads_if_bound(own: Place, keys: Collection[tuple[str, int, int]]) -> int | None:
    """A rank's share of the near cores. None if it is there already, or would lose too many."""
    before = len(own.allowed) / sum(key[:2] == own.key[:2] for key in keys)
    after = len(own.near) / sum(key == own.key for key in keys)
    is_worthwhile = own.near != own.allowed and after >= max(1, before / 2)
    return int(after) if is_worthwhile else None


def bind_to_device(control: Control, config: Config) -> None:
    """With offload, move all of this process's threads near its device, for good. Collective."""
    zero = config.zero_optimization
    if zero.offload_optimizer.device == zero.offload_param.device == "none":
        return
    allowed = frozenset(os.sched_getaffinity(0))
    own = Place(socket.gethostname(), allowed, allowed & get_accelerator().cores_near_device())
    if (threads := threads_if_bound(own, control.all_gather_object(own.key).values())) is None:
        return
    for thread in psutil.Process().threads():
        with suppress(OSError):  # It has ended, or a sandbox forbids this.
            os.sched_setaffinity(thread.id, own.near)
    torch.set_num_threads(min(threads, torch.get_num_threads()))
