"""Start one launcher on each node with srun or mpirun. They then watch each other as peers."""

import os
import signal
import subprocess
import sys

from zerocore.launcher.exports import startup_variables
from zerocore.launcher.job import Job
from zerocore.launcher.outcome import RemoteChild

# The job travels in the environment, which no shell expands and no process list shows.
JOB_VARIABLE = "ZEROCORE_JOB"
_LAUNCHER = [sys.executable, "-m", "zerocore.launcher.remote"]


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
        *user_arguments,
        *_LAUNCHER,
        "slurm",
    ]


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
        environment = {**os.environ, JOB_VARIABLE: job.to_json()}
        super().__init__(command[0], command, stdin=subprocess.DEVNULL, env=environment)

    def stop(self, number: int) -> None:
        # srun answers a single SIGINT with a status line.
        super().stop(number if number == signal.SIGKILL else signal.SIGTERM)
