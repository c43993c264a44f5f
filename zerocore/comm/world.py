"""Joining the job, and making private process groups that obey its timeout."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm.environment import discover_rank_environment
from zerocore.errors import ConfigError

#: Global ranks, in ascending order.
Ranks = tuple[int, ...]

_timeout = timedelta(minutes=30)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | float | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Join the job that the launcher, torchrun, srun or mpirun started, or make one of one rank.

    An existing torch.distributed group is kept. `timeout`, in seconds or as a timedelta, bounds
    every wait on the groups that zerocore makes afterwards, and every wait for another rank's
    next call. `verbose` and `config` are accepted for DeepSpeed's callers and have no effect.
    """
    global _timeout
    if timeout is not None:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if timeout <= timedelta(0):
            raise ConfigError(f"timeout is {timeout}, but must be positive.")
        _timeout = timeout
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ConfigError(
            "dist_init_required is False, but torch.distributed is not initialized. "
            "Call torch.distributed.init_process_group first, or leave the argument out."
        )

    accelerator = get_accelerator()
    rendezvous: dict[str, Any]
    if init_method or rank >= 0 or discover_rank_environment(distributed_port, auto_mpi_discovery):
        rendezvous = {"init_method": init_method, "rank": rank, "world_size": world_size}
    else:
        rendezvous = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    select_device()
    backend = dist_backend or accelerator.communication_backend_name()
    dist.init_process_group(backend, timeout=_timeout, **rendezvous)


def select_device() -> None:
    """Make this rank's device current, where a launcher has said which one that is."""
    if "LOCAL_RANK" in os.environ:
        accelerator = get_accelerator()
        # Some schedulers show each rank only its own device.
        accelerator.set_device(get_local_rank() if accelerator.device_count() > 1 else 0)


def get_local_rank() -> int:
    """This rank's position on its host."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup | None:
    """The group of all ranks."""
    return dist.group.WORLD


def get_timeout() -> timedelta:
    """The longest that a rank waits for another."""
    return _timeout


def ranks_of(group: dist.ProcessGroup | None) -> Ranks:
    """The global ranks of a process group. None stands for the whole job."""
    if group is None:
        return tuple(range(dist.get_world_size()))
    return tuple(sorted(dist.get_process_group_ranks(group)))


def name_ranks(ranks: Sequence[int]) -> str:
    """'rank 1', or 'ranks 0, 2'."""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def new_private_group(ranks: Sequence[int], backend: str) -> dist.ProcessGroup:
    """A group that no user code knows of. Every rank of the job must call, member or not."""
    return dist.new_group(list(ranks), timeout=_timeout, backend=backend, group_desc="zerocore")
