"""How gloo groups connect: on which interface, and to how many peers."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm import interface
from zerocore.comm.descriptors import reserve_descriptors
from zerocore.errors import RankLostError

_Group = TypeVar("_Group")

#: From this size on, a group connects a pair of ranks only if they talk.
LAZY_FROM = 64
_LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"
_ONE_HOST = "none"


def choose_interface(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    """Set GLOO_SOCKET_IFNAME if the job needs it. All ranks call. See Note [Gloo's interface]."""
    server = store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    address = None
    if isinstance(server, dist.TCPStore):
        address = interface.address_towards(server.host)
        # On the store's own host its name may be loopback too, so ranks there need a peer's
        # address. If none has given one, the last rank to come says so.
        key = f"zerocore/address/{size}"
        if address:
            store.set(key, address)
        if store.add(f"{key}/arrived", 1) == size:
            store.compare_set(key, "", _ONE_HOST)
        if not address and not os.environ.get(interface.VARIABLE):
            _wait_for(store, key, rank, timeout)
            if (peer := store.get(key).decode()) == _ONE_HOST:
                return
            address = interface.address_towards(peer)
    os.environ.update(interface.gloo_settings(address, os.environ))


def connect(make: Callable[[], _Group], rank: int, size: int, timeout: timedelta) -> _Group:
    """Call `make` for a gloo group in which this process is `rank` of `size`, with few sockets."""
    purpose = f"A gloo group of {size} ranks"
    if size < LAZY_FROM or _LAZY_VARIABLE in os.environ:
        reserve_descriptors(size, purpose)
        return make()
    # Messages go to ranks a power of two away. Buffers, if gloo carries them, go to all.
    distances = [1 << power for power in range((size - 1).bit_length())]
    carries_buffers = get_accelerator().communication_backend_name() == "gloo"
    reserve_descriptors(size if carries_buffers else 2 * len(distances), purpose)
    os.environ[_LAZY_VARIABLE] = "1"  # `new_group` takes no options for gloo.
    try:
        group = make()
    finally:
        del os.environ[_LAZY_VARIABLE]
    _greet(group, rank, size, distances, timeout)
    return group


def _greet(group: Any, rank: int, size: int, distances: list[int], timeout: timedelta) -> None:
    """Open the connections of messages now, while all ranks are here.

    The first `send` or `recv` of a pair may block until the peer makes its own, with no timeout.
    """
    sent, received = torch.zeros(2, 1, dtype=torch.uint8, device="cpu")
    for distance in distances:
        receiving = group.recv([received], (rank + distance) % size, 0)
        sending = group.send([sent], (rank - distance) % size, 0)
        receiving.wait(timeout)
        sending.wait(timeout)


def _wait_for(store: dist.Store, key: str, rank: int, timeout: timedelta) -> None:
    try:
        store.wait([key], timeout)
    except dist.DistStoreError as error:
        raise RankLostError(
            f"Rank {rank} is joining the job, but a peer did not come within "
            f"{timeout.total_seconds():g} s. Check that every rank has started. If one is only "
            "slow, raise zerocore.init_distributed(timeout=...)."
        ) from error
