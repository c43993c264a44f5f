"""What each rank of a node is started with. Nothing here starts a process."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from zerocore.compat.alias import with_alias, without_alias
from zerocore.errors import ConfigError
from zerocore.launcher.job import Job
from zerocore.launcher.machine import Machine

#: For ranks that compute on the CPU. glibc's caches of small blocks keep the slivers beside a freed
#: tensor, whose space is then too short for the next one of its size. They cannot be switched off
#: once a process runs.
HOST_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


@dataclass(frozen=True)
class RankPlan:
    rank: int
    command: list[str]
    environment: dict[str, str]
    cores: list[int] | None
    log_file: Path | None


def plan_rank(
    job: Job, node_rank: int, local_rank: int, machine: Machine, inherited: Mapping[str, str]
) -> RankPlan:
    rank = job.first_rank(node_rank) + local_rank
    return RankPlan(
        rank=rank,
        command=rank_command(job, local_rank),
        environment=rank_environment(job, node_rank, local_rank, machine, inherited),
        cores=_bound_cores(job, node_rank, local_rank, machine),
        log_file=Path(f"{job.log_prefix}_rank{rank}.log") if job.log_prefix else None,
    )


def rank_command(job: Job, local_rank: int) -> list[str]:
    flag = [f"--local_rank={local_rank}"] if job.pass_local_rank else []
    return [*job.program, *flag, *job.arguments]


def rank_environment(
    job: Job, node_rank: int, local_rank: int, machine: Machine, inherited: Mapping[str, str]
) -> dict[str, str]:
    """A rank's whole environment, whichever way the job was started."""
    local_size = len(job.nodes[node_rank].slots)
    # The "cross" group holds the ranks that have this local rank, one from each node.
    cross_nodes = [index for index, node in enumerate(job.nodes) if local_rank < len(node.slots)]
    settings: dict[str, object] = {
        "RANK": job.first_rank(node_rank) + local_rank,
        "WORLD_SIZE": job.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": local_size,
        "CROSS_RANK": cross_nodes.index(node_rank),
        "CROSS_SIZE": len(cross_nodes),
        "MASTER_ADDR": job.master_addr,
        "MASTER_PORT": job.master_port,
        # torchrun's names, which libraries read too.
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": node_rank,
        "TORCHELASTIC_RESTART_COUNT": job.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        # The launcher serves the store, so rank 0 is a client like the others.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "ZEROCORE_STORE_PORT": job.master_port,
    }
    for variable in machine.device_variables:
        settings[variable] = ",".join(_node_devices(job, node_rank, machine))
    if cores := _bound_cores(job, node_rank, local_rank, machine):
        settings["OMP_NUM_THREADS"] = len(cores)
    elif local_size > 1 and not inherited.get("OMP_NUM_THREADS"):
        # Left alone, every rank would start a thread for every core.
        settings["OMP_NUM_THREADS"] = max(1, machine.usable_cores // local_size)
    inherited = (with_alias if job.alias_deepspeed else without_alias)(inherited)
    defaults = {} if machine.device_variables else HOST_ALLOCATOR
    return {**defaults, **inherited, **{name: str(value) for name, value in settings.items()}}


def _node_devices(job: Job, node_rank: int, machine: Machine) -> list[str]:
    node = job.nodes[node_rank]
    if max(node.slots) >= len(machine.devices):
        raise ConfigError(
            f"The job uses slot {max(node.slots)} of {node.host}, which sees only "
            f"{len(machine.devices)} device(s). Lower its slots in the hostfile, or check "
            f"{machine.device_variables[0]} there."
        )
    return [machine.devices[slot] for slot in node.slots]


def _bound_cores(job: Job, node_rank: int, local_rank: int, machine: Machine) -> list[int] | None:
    if not job.bind_cores:
        return None
    node = job.nodes[node_rank]
    cores = job.core_list or machine.cores
    if forbidden := [core for core in cores if core not in machine.cores]:
        raise ConfigError(
            f"--bind_core_list names core {forbidden[0]}, but on {node.host} this job may use "
            f"only {','.join(map(str, machine.cores))}."
        )
    share = len(cores) // len(node.slots)
    if share == 0:
        raise ConfigError(
            f"Cannot bind {len(node.slots)} ranks to {len(cores)} core(s) on {node.host}. "
            "Start fewer ranks, or do not bind them."
        )
    return cores[local_rank * share : (local_rank + 1) * share]
