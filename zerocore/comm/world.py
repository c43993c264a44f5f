"""Joining the job, and making private process groups that obey its timeout."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm import gloo_setup
from zerocore.comm.descriptors import reserve_descriptors
from zerocore.comm.environment import discover_rank_environment
from zerocore.errors import ConfigError
from zerocore.torch_internals import group_timeout, sequence_number

#: Global ranks, in ascending order.
Ranks = tuple[int, ...]

_timeout, _is_timeout_given = timedelta(minutes=30), False
# The default groups for whose ranks gloo's interface has been chosen.
_jobs_with_interface: WeakSet[dist.ProcessGroup] = WeakSet()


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
    next call. Without it, one that was given to `init_process_group` holds, or else the minutes
    in DEEPSPEED_TIMEOUT. `verbose` and `config` are accepted for DeepSpeed's callers and have no
    effect.
    """
    global _timeout, _is_timeout_given
    if timeout is None and not dist.is_initialized():
        timeout = _timeout_from_environment()
    if timeout is not None:
        timeout = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        if timeout <= timedelta(0):
            raise ConfigError(f"timeout is {timeout}, but must be positive.")
        _timeout, _is_timeout_given = timeout, True
    if dist.is_initialized():
        if not _is_timeout_given:
            _timeout = group_timeout(dist.group.WORLD) or _timeout
        return
    if dist_init_required is False:
        raise ConfigError(
            "dist_init_required is False, but torch.distributed is not initialized. "
            "Call torch.distributed.init_process_group first, or leave the argument out."
        )

    accelerator = get_accelerator()
    has_peers = (
        init_method or rank >= 0 or discover_rank_environment(distributed_port, auto_mpi_discovery)
    )
    select_device()
    backend = dist_backend or accelerator.communication_backend_name()
    if has_peers:
        _join(backend, init_method, rank, world_size)
    else:
        dist.init_process_group(
            backend, timeout=_timeout, store=dist.HashStore(), rank=0, world_size=1
        )


def _timeout_from_environment() -> timedelta | None:
    if not (minutes := os.environ.get("DEEPSPEED_TIMEOUT", "").strip()):
        return None
    if not minutes.isdecimal() or not int(minutes):
        raise ConfigError(f"DEEPSPEED_TIMEOUT is {minutes!r}. Set it to a whole number of minutes.")
    return timedelta(minutes=int(minutes))


def _join(backend: str, init_method: str | None, rank: int, size: int) -> None:
    has_gloo = "gloo" in backend.lower()
    ranks = size if size > 0 else int(os.environ.get("WORLD_SIZE") or 1)
    is_first = (str(rank) if rank >= 0 else os.environ.get("RANK")) == "0"
    serves_store = is_first and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    reserve_descriptors(ranks * (2 * serves_store + has_gloo), f"A job of {ranks} ranks")
    if not has_gloo:
        dist.init_process_group(backend, init_method, _timeout, size, rank)
        return
    # torch's two steps, taken apart since gloo connects in the second.
    store, rank, size = next(dist.rendezvous(init_method or "env://", rank, size, timeout=_timeout))
    store.set_timeout(_timeout)
    store = dist.PrefixStore("default_pg", store)
    gloo_setup.choose_interface(store, rank, size, _timeout)
    dist.init_process_group(backend, timeout=_timeout, store=store, rank=rank, world_size=size)


def check_world_size() -> None:
    """Refuse a process group of one in a job of several, where each rank would train alone."""
    launched = os.environ.get("WORLD_SIZE", "")
    if dist.get_world_size() == 1 and launched.isdecimal() and int(launched) > 1:
        raise ConfigError(
            f"WORLD_SIZE is {launched}, but torch.distributed has a group of one rank, so each "
            "process would train alone. Call zerocore.init_distributed() before the code that "
            "makes that group. If each is meant to train alone, set WORLD_SIZE to 1."
        )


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
    """'rank 1', 'ranks 0, 2' or 'ranks 0-6, 8'."""
    names = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        names += run if len(run) < 4 else [f"{run[0]}-{run[-1]}"]
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(names)}"


def collectives_launched() -> int:
    """How many this rank has launched on the script's group of all ranks."""
    return sequence_number(dist.group.WORLD)


def new_private_group(ranks: Sequence[int], backend: str) -> dist.ProcessGroup:
    """A group that no user code knows of. Every rank of the job must call, member or not."""
    make = partial(
        dist.new_group, list(ranks), timeout=_timeout, backend=backend, group_desc="zerocore"
    )
    if backend != "gloo":
        return make(pg_options=get_accelerator().process_group_options(backend, _timeout))
    world, rank = dist.group.WORLD, dist.get_rank()
    assert world is not None
    if world not in _jobs_with_interface:
        gloo_setup.choose_interface(world.get_group_store(), rank, world.size(), _timeout)
        _jobs_with_interface.add(world)
    with _without_bound_device(world):
        if rank not in ranks:
            return make()
        return gloo_setup.connect(make, sorted(ranks).index(rank), len(ranks), _timeout)


def new_bare_gloo_group(store: dist.Store, ranks: Ranks) -> dist.ProcessGroupGloo:
    """A gloo group that torch.distributed does not know of. Only `ranks` call, after `initialize`.

    `store` must be this group's alone.
    """
    position = ranks.index(dist.get_rank())
    make = partial(dist.ProcessGroupGloo, store, position, len(ranks), _timeout)
    return gloo_setup.connect(make, position, len(ranks), _timeout)


@contextmanager
def _without_bound_device(world: dist.ProcessGroup) -> Iterator[None]:
    """Hide the `device_id` that a script gave to `init_process_group`.

    With one, `new_group` has the ranks outside a group split NCCL's communicator, whatever the new
    group's backend. That waits for all ranks, and the members of a gloo group never come.
    """
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device
