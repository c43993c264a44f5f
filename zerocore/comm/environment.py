"""Complete the variables of torch's `env://` rendezvous from whatever started this process."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from zerocore.errors import ConfigError


class _Names(NamedTuple):
    """What one kind of launcher calls its variables."""

    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


_TORCH = _Names("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Only a step of `srun` has SLURM_STEP_NUM_TASKS. A batch script's shell has SLURM_PROCID and
# SLURM_NTASKS too, though it is a single process.
_SLURM = _Names(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
_OPEN_MPI = _Names(*(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
_MVAPICH = _Names(*(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
_MPICH = _Names("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def discover_rank_environment(default_port: int = 29500, use_mpi: bool = True) -> bool:
    """Fill in whichever of RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT are missing.

    They come from SLURM's variables or, with `use_mpi`, from MPI's. LOCAL_WORLD_SIZE is filled in
    too where it is known. Returns False, and changes nothing, if no launcher started this process.
    """
    given = {name: value for name, value in os.environ.items() if value}
    # A rank that already has its identity was started by a launcher inside the SLURM or MPI task,
    # whose variables then describe that launcher.
    has_identity = all(name in given for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    found = {} if has_identity else _from_scheduler(given, use_mpi)
    found |= {
        name: given[name] for name in (*_TORCH, "MASTER_ADDR", "MASTER_PORT") if name in given
    }
    if "RANK" not in found and _is_alone(found):
        return False

    for name in ("RANK", "WORLD_SIZE"):
        if name not in found:
            present = ", ".join(f"{key}={found[key]}" for key in _TORCH if key in found)
            raise ConfigError(
                f"The environment has {present} but no {name}. Start the script with `zerocore`, "
                "set both RANK and WORLD_SIZE, or unset these to train as one process."
            )
    world_size = _integer(found, "WORLD_SIZE", 1, 2**31 - 1)
    _integer(found, "RANK", 0, world_size - 1)

    if world_size == 1 or found.get("LOCAL_WORLD_SIZE") == str(world_size):
        found.setdefault("MASTER_ADDR", "127.0.0.1")
        found.setdefault("LOCAL_RANK", found["RANK"])
    if "MASTER_ADDR" not in found and "SLURM_STEP_NODELIST" in given and not _mpi_names(given):
        found["MASTER_ADDR"] = _first_host(given["SLURM_STEP_NODELIST"])
    if "MASTER_ADDR" not in found:
        raise ConfigError(
            f"WORLD_SIZE is {world_size} but MASTER_ADDR is not set. Set it to the host of rank 0 "
            "on every rank, as in `mpirun -x MASTER_ADDR=HOST`, or start the job with `zerocore`."
        )
    if "LOCAL_RANK" not in found:
        if found["MASTER_ADDR"] not in ("localhost", "127.0.0.1", "::1"):
            raise ConfigError(
                f"RANK is {found['RANK']} but LOCAL_RANK is not set. Set it to this process's "
                "number on its own host, which chooses its device."
            )
        found["LOCAL_RANK"] = found["RANK"]
    found.setdefault("MASTER_PORT", str(default_port))
    _integer(found, "LOCAL_RANK", 0, world_size - 1)
    _integer(found, "MASTER_PORT", 0 if world_size == 1 else 1, 65535)
    os.environ.update(found)
    if given.get("ZEROCORE_STORE_PORT", found["MASTER_PORT"]) != found["MASTER_PORT"]:
        # The script chose a port of its own, where the launcher does not listen, so rank 0 must.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    return True


def _is_alone(found: Mapping[str, str]) -> bool:
    """Some libraries export LOCAL_RANK=-1 or 0, or WORLD_SIZE=1, in a single process."""
    return found.get("WORLD_SIZE", "1") == "1" and found.get("LOCAL_RANK", "0") in ("-1", "0")


def _from_scheduler(given: Mapping[str, str], use_mpi: bool) -> dict[str, str]:
    # MPI comes first: in an allocation mpirun starts its own daemons with srun, one to a node.
    if names := _mpi_names(given):
        return _translate(given, names) if use_mpi else {}
    if _SLURM.rank not in given or _SLURM.world_size not in given:
        return {}
    found = _translate(given, _SLURM)
    if counts := found.pop("LOCAL_WORLD_SIZE", None):
        node = int(given.get("SLURM_NODEID", "0"))
        found["LOCAL_WORLD_SIZE"] = _tasks_per_node(counts)[node]
    # A step of one task, such as the shell of `srun --pty bash`, has no peers to meet.
    return {} if found["WORLD_SIZE"] == "1" else found


def _mpi_names(given: Mapping[str, str]) -> _Names | None:
    for names in (_OPEN_MPI, _MVAPICH, _MPICH):
        # `srun --mpi=pmi2` sets PMI_RANK and PMI_SIZE, but not the local rank.
        is_srun = names.local_rank not in given and _SLURM.world_size in given
        if names.rank in given and names.world_size in given and not is_srun:
            return names
    return None


def _translate(given: Mapping[str, str], names: _Names) -> dict[str, str]:
    pairs = zip(_TORCH, names, strict=True)
    return {ours: given[theirs] for ours, theirs in pairs if theirs in given}


def _tasks_per_node(counts: str) -> list[str]:
    """Expand SLURM's `2(x3),1` to 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [count for count, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(node_list: str) -> str:
    """The first name in SLURM's `gpu[03-05,09],login1`, here `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _integer(found: Mapping[str, str], name: str, lowest: int, highest: int) -> int:
    text = found[name]
    if not text.isdecimal() or not lowest <= int(text) <= highest:
        raise ConfigError(
            f"{name} is {text!r}. Set it to a whole number from {lowest} to {highest}."
        )
    return int(text)
