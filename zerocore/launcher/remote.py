"""What ssh, srun and mpirun run on a node: `python -m zerocore.launcher.remote HOW [NODE_RANK]`."""

import os
import select
import sys
import threading

from zerocore.errors import ZerocoreError
from zerocore.launcher.failure import Blame, Failure
from zerocore.launcher.guard import run_guarded
from zerocore.launcher.job import Job
from zerocore.launcher.node import failure_to_start, host_store, run_node
from zerocore.launcher.outcome import send_outcome
from zerocore.launcher.peers import Meeting
from zerocore.launcher.restarts import run_with_restarts
from zerocore.launcher.schedulers import JOB_VARIABLE
from zerocore.launcher.ssh import AFTER_SAVES
from zerocore.launcher.supervisor import Supervisor, conclude
from zerocore.log import logger


def main(how: str, node_rank: str | None = None) -> int:
    logger.setLevel("WARNING")  # The launcher that the user started does the talking.
    if how == "ssh":
        return run_guarded(lambda: _run_under_ssh(int(node_rank or 0)))
    job = Job.from_json(os.environ.pop(JOB_VARIABLE))
    if node_rank is None:  # SLURM numbers nodes in an order of its own.
        return run_guarded(lambda: _run_as_task(job, _slurm_node_rank(job)))
    return run_guarded(lambda: _run_as_task(job, int(node_rank)))


def _run_under_ssh(node_rank: int) -> int:
    """See Note [Lifeline]."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open(lifeline, "rb", buffering=0, closefd=False) as stream:
        job = Job.from_json(stream.readline())
    os.environ.update(job.exports)
    host = job.nodes[node_rank].host
    supervisor = Supervisor(job.grace_period, job.save_timeout, f"The launcher on {host}")
    lost = threading.Event()

    def listen() -> None:
        while select.select([lifeline], [], [], job.connection_timeout)[0]:
            if not (message := os.read(lifeline, 1)):
                break
            after_saves, number = divmod(message[0], AFTER_SAVES)
            if number:
                reason = Failure(Blame.BYSTANDER, "It was stopped.")
                supervisor.request_stop(reason, number, bool(after_saves))
        # A write to a connection that has hung would hang too.
        lost.set()
        logger.disabled = True
        supervisor.waits_for_saves = False
        supervisor.request_stop(Failure(Blame.OWN, "The connection was lost."))

    threading.Thread(target=listen, daemon=True).start()
    try:
        if node_rank == 0:
            job, _store = host_store(job)
    except ZerocoreError as error:
        return send_outcome(failure_to_start(host, error))
    failure = run_node(job, node_rank, supervisor)
    return 1 if lost.is_set() else send_outcome(failure)


def _run_as_task(job: Job, node_rank: int) -> int:
    # These describe this launcher, and some libraries would take them for a rank's.
    for name in [name for name in os.environ if name.startswith(("OMPI_COMM_WORLD_", "PMI_"))]:
        del os.environ[name]
    os.environ.update(job.exports)
    try:
        meeting = Meeting(job, node_rank)
        failure = run_with_restarts(job, meeting.run_attempt, is_silent=node_rank > 0)
    except ZerocoreError as error:
        return send_outcome(failure_to_start(job.nodes[node_rank].host, error))
    if node_rank == 0:
        return send_outcome(failure)
    # Node 0 speaks for all, and would be killed before it had if another task failed first.
    return conclude(failure) if 0 in meeting.lost_nodes else 0


def _slurm_node_rank(job: Job) -> int:
    return [node.host for node in job.nodes].index(os.environ["SLURMD_NODENAME"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
