"""Start one launcher on each node with srun or mpirun. They then watch each other as peers."""

import os
import re
import signal
import subprocess
import sys

from zerocore.launcher.exports import startup_variables
from zerocore.launcher.job import Job
from zerocore.launcher.outcome import RemoteChild
from zerocore.log import logger

# The job travels in the environment, which no shell expands and no process list shows.
JOB_VARIABLE = "ZEROCORE_JOB"
_LAUNCHER = [sys.executable, "-m", "zerocore.launcher.remote"]
# srun would give a node's one task, which starts all its ranks, only one rank's share of these.
_PER_TASK_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
)
_GPU_FLAG = re.compile(r"-G|--(gpus|gres(=|$)|tres-per-task)")


def srun_command(job: Job, user_arguments: list[str]) -> list[str]:
    return [
        "srun",
        f"--nodelist={','.join(node.host for node in job.nodes)}",
        f"--nodes={len(job.nodes)}",
        f"--ntasks={len(job.nodes)}",
        "--ntasks-per-node=1",
        "--cpu-bind=none",
        "--export=ALL",
        "--kill-on-bad-exit",
        "--unbuffered",
        *([] if any(map(_GPU_FLAG.match, user_arguments)) else _gpu_request(job)),
        *user_arguments,
        *_LAUNCHER,
        "slurm",
    ]


def _gpu_request(job: Job) -> list[str]:
    """What to ask for, so that a node's task has the GPUs of all its ranks."""
    if "SLURM_JOB_ID" not in os.environ:
        logger.warning(
            "This is outside a SLURM allocation, so each node may get one core and no GPU. Run "
            'under sbatch or salloc, or add --launcher_args="--gpus-per-node=N --cpus-per-task=N".'
        )
        return []
    per_task = os.environ.get("SLURM_TRES_PER_TASK", "")
    if "SLURM_GPUS_PER_TASK" not in os.environ and "gpu" not in per_task:
        return []  # A step has all that the allocation has on its nodes.
    # A step that names no GPUs inherits the allocation's number for each task.
    counts = [max(node.slots) + 1 for node in job.nodes]
    is_uneven = "," in os.environ.get("SLURM_TASKS_PER_NODE", "") and len(set(counts)) > 1
    return [f"--gpus={sum(counts)}" if is_uneven else f"--gpus-per-node={max(counts)}"]


def mpirun_command(job: Job, user_arguments: list[str]) -> list[str]:
    names = [JOB_VARIABLE, *startup_variables(job.exports)]
    forwarding = [word for name in names for word in ("-x", name)]
    # By default Open MPI would confine a node's launcher, and so all its ranks, to one core.
    is_bound = any(argument.lstrip("-").startswith("bind-to") for argument in user_arguments)
    command = ["mpirun", *user_arguments, *([] if is_bound else ["--bind-to", "none"])]
    for node_rank, node in enumerate(job.nodes):
        command += ["-n", "1", "--host", node.host, "--wdir", os.getcwd(), *forwarding]
        command += [*_LAUNCHER, "openmpi", str(node_rank), ":"]
    return command[:-1]


class Step(RemoteChild):
    def __init__(self, job: Job, command: list[str]) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in _PER_TASK_VARIABLES}
        environment[JOB_VARIABLE] = job.to_json()
        super().__init__(command[0], command, stdin=subprocess.DEVNULL, env=environment)

    def stop(self, number: int) -> None:
        # srun answers a single SIGINT with a status line.
        super().stop(number if number == signal.SIGKILL else signal.SIGTERM)
