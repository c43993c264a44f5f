"""Start a job in the way that its flags ask for."""

import argparse
import os
import shlex
from pathlib import Path

from zerocore.comm.descriptors import reserve_descriptors
from zerocore.launcher import schedulers, ssh
from zerocore.launcher.exports import collect_exports
from zerocore.launcher.failure import Failure
from zerocore.launcher.guard import run_guarded
from zerocore.launcher.hosts import is_this_host
from zerocore.launcher.job import Job
from zerocore.launcher.node import run_only_node
from zerocore.launcher.peers import Meeting
from zerocore.launcher.placement import plan_job
from zerocore.launcher.ranks import rank_command
from zerocore.launcher.restarts import run_with_restarts
from zerocore.launcher.supervisor import Supervisor, conclude
from zerocore.log import logger

# Beyond the grace period, for a node to kill what is left and to report.
_REMOTE_MARGIN_SECONDS = 10.0
_DESCRIPTORS_PER_SSH = 2  # Its input, and its standard error.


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
    commands = _remote_commands(job, options)
    if options.dry_run:
        _print_plan(job, commands)
        return 0
    _announce(job)
    if options.no_ssh:
        return conclude(run_with_restarts(job, Meeting(job, options.node_rank).run_attempt))
    if not commands:
        return conclude(run_with_restarts(job, run_only_node))
    if options.launcher == "ssh":
        reserve_descriptors(_DESCRIPTORS_PER_SSH * len(commands), f"ssh to {len(commands)} nodes")
        return conclude(run_with_restarts(job, lambda job: _run_over_ssh(job, commands)))
    # The nodes restart their ranks themselves, and so keep their allocation.
    return conclude(_supervisor_of_nodes(job).run([schedulers.Step(job, commands[0])]))


def _run_over_ssh(job: Job, commands: list[list[str]]) -> Failure | None:
    supervisor = _supervisor_of_nodes(job)
    return supervisor.run([ssh.Connection(job, *each, supervisor) for each in enumerate(commands)])


def _supervisor_of_nodes(job: Job) -> Supervisor:
    return Supervisor(job.grace_period + _REMOTE_MARGIN_SECONDS, job.save_timeout, is_remote=True)


def _remote_commands(job: Job, options: argparse.Namespace) -> list[list[str]]:
    """What starts the launchers on the nodes; nothing, if this launcher starts ranks itself."""
    if options.launcher == "slurm":
        return [schedulers.srun_command(job, options.launcher_args)]
    if options.launcher == "openmpi":
        return [schedulers.mpirun_command(job, options.launcher_args)]
    is_here = len(job.nodes) == 1 and is_this_host(job.nodes[0].host) and not options.force_multi
    if is_here or options.no_ssh:
        return []
    return [ssh.node_command(job, node_rank, options) for node_rank in range(len(job.nodes))]


def _announce(job: Job) -> None:
    ranks = f"{job.world_size} rank{'s' * (job.world_size > 1)}"
    where = job.nodes[0].host if len(job.nodes) == 1 else f"{len(job.nodes)} nodes"
    logs = f", with output in {job.log_prefix}_rank*.log" if job.log_prefix else ""
    logger.info("Starting %s on %s%s.", ranks, where, logs)


def _print_plan(job: Job, commands: list[list[str]]) -> None:
    print(f"Ranks meet at {job.master_addr}, on port {job.master_port or 'chosen at the start'}.")
    if job.exports:
        # Names only, since values may be tokens.
        print(f"Set on every node: {', '.join(sorted(job.exports))}")
    for command in commands:
        print(shlex.join(command))
    for node_rank, node in enumerate(job.nodes):
        for local_rank, slot in enumerate(node.slots):
            rank, command = job.first_rank(node_rank) + local_rank, rank_command(job, local_rank)
            print(f"rank {rank} on {node.host}, slot {slot}: {shlex.join(command)}")
