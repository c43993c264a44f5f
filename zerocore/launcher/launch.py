"""Start a job in the way that its flags ask for."""

import argparse
import os
import shlex
from pathlib import Path

from zerocore.launcher.exports import collect_exports
from zerocore.launcher.guard import run_guarded
from zerocore.launcher.job import Job
from zerocore.launcher.machine import Machine
from zerocore.launcher.node import host_store, start_ranks
from zerocore.launcher.placement import plan_job
from zerocore.launcher.ranks import rank_command
from zerocore.launcher.supervisor import Supervisor, conclude
from zerocore.log import logger


def launch(options: argparse.Namespace) -> int:
    # The first failure is an error, and is shown at every level.
    logger.setLevel(options.log_level.replace("critical", "error").upper())
    if not options.save_pid:
        return run_guarded(lambda: _run(options))
    pid_file = Path(f"/tmp/{os.getpid()}.deepspeed")
    pid_file.unlink(missing_ok=True)
    with pid_file.open("x") as file:
        file.write(str(os.getpid()))
    try:
        return run_guarded(lambda: _run(options))
    finally:
        pid_file.unlink(missing_ok=True)


def _run(options: argparse.Namespace) -> int:
    exports = collect_exports()
    os.environ.update(exports)  # They may choose the accelerator, or its devices.
    job = plan_job(options, exports)
    if options.dry_run:
        _print_plan(job)
        return 0
    return _run_here(job)


def _run_here(job: Job) -> int:
    job, _store = host_store(job)
    _announce(job)
    supervisor = Supervisor(job.grace_period)
    return conclude(supervisor.run(start_ranks(job, 0, Machine.detect())))


def _announce(job: Job) -> None:
    ranks = f"{job.world_size} rank{'s' * (job.world_size > 1)}"
    where = job.nodes[0].host if len(job.nodes) == 1 else f"{len(job.nodes)} nodes"
    logs = f", with output in {job.log_prefix}_rank*.log" if job.log_prefix else ""
    logger.info("Starting %s on %s%s.", ranks, where, logs)


def _print_plan(job: Job) -> None:
    print(f"Ranks meet at {job.master_addr}, on port {job.master_port or 'chosen at the start'}.")
    if job.exports:
        # Names only, since values may be tokens.
        print(f"Set on every node: {', '.join(sorted(job.exports))}")
    for node_rank, node in enumerate(job.nodes):
        for local_rank, slot in enumerate(node.slots):
            rank, command = job.first_rank(node_rank) + local_rank, rank_command(job, local_rank)
            print(f"rank {rank} on {node.host}, slot {slot}: {shlex.join(command)}")
