"""The ways in which a check's processes form a job. Each `join` runs once, on every rank."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

import zerocore
from tests.parity import gpu_collectives
from zerocore.accelerator import get_accelerator, set_accelerator
from zerocore.comm import communicators
from zerocore.comm.order import Order
from zerocore.comm.shared_memory.link import HostLink, link_host


class Place(NamedTuple):
    rank: int
    size: int
    rendezvous: str  # An `init_method`.


class Layout(NamedTuple):
    """Checks that follow each other with equal layouts share their processes."""

    size: int
    join: Callable[[Place], None]
    is_supported: bool = True  # If not, an error of the backend's own skips the check.


def as_users_do(place: Place) -> None:
    """A GPU for each rank. A single rank calls no backend."""
    _join(place, device=place.rank)


def through_backend(place: Place) -> None:
    """A GPU for each rank, and even a single rank plays rounds and calls the backend."""
    communicators.Communicators.smallest_group = 1
    _join(place, device=place.rank)


def sharing_over_gloo(place: Place) -> None:
    """All ranks on the first GPU, which NCCL refuses."""
    _use_backend("gloo")
    _join(place, device=0)


def sharing_over_nccl(place: Place) -> None:
    """All ranks on the first GPU. NCCL allows it if it takes them for ranks of different hosts."""
    os.environ.update(NCCL_HOSTID=f"gpu-check-{place.rank}", NCCL_NET="Socket")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    _use_backend("nccl")
    _join(place, device=0)
    token = torch.zeros(1, device=get_accelerator().device())
    dist.all_reduce(token)  # NCCL connects at its first collective.
    token.item()


def no_job(place: Place) -> None:
    """For a check that starts processes of its own."""


def communicate_like_gpus() -> None:
    """From now on CPU ranks move their buffers as GPU ranks do, and not through shared memory."""
    gpu_collectives().start()
    communicators.link_host = _link_pipes_only


def _link_pipes_only(order: Order, share_memory: bool) -> HostLink | None:
    return link_host(order, share_memory=False)


def _join(place: Place, device: int) -> None:
    os.environ["LOCAL_RANK"] = str(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // place.size))
    communicate_like_gpus()
    zerocore.init_distributed(init_method=place.rendezvous, rank=place.rank, world_size=place.size)


def _use_backend(name: str) -> None:
    class WithBackend(type(get_accelerator())):
        def communication_backend_name(self) -> str:
            return name

    set_accelerator(WithBackend())
