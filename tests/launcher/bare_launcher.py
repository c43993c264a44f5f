"""RANKS GRACE_PERIOD SCRIPT: the launcher's supervision, without the seconds that torch costs."""

import sys

from zerocore.launcher.guard import run_guarded
from zerocore.launcher.job import Job, Node
from zerocore.launcher.machine import Machine
from zerocore.launcher.node import start_ranks
from zerocore.launcher.supervisor import Supervisor, conclude


def supervise():
    ranks, grace_period, script = sys.argv[1:]
    job = Job(
        nodes=[Node("localhost", list(range(int(ranks))))],
        program=[sys.executable, "-u", script],
        arguments=[],
        pass_local_rank=False,
        master_addr="127.0.0.1",
        master_port=0,
        exports={},
        bind_cores=False,
        core_list=None,
        log_prefix=None,
        grace_period=float(grace_period),
        connection_timeout=60,
    )
    supervisor = Supervisor(job.grace_period)
    return conclude(supervisor.run(start_ranks(job, 0, Machine([], [], [], 1))))


if __name__ == "__main__":
    sys.exit(run_guarded(supervise))
