"""Run the ranks of one node."""

import contextlib
import dataclasses
import os
import signal
import socket
from typing import TYPE_CHECKING

from zerocore.comm import interface
from zerocore.comm.descriptors import reserve_descriptors
from zerocore.errors import ConfigError, ZerocoreError
from zerocore.launcher import guard
from zerocore.launcher.child import Child
from zerocore.launcher.failure import Blame, Failure
from zerocore.launcher.hosts import is_loopback
from zerocore.launcher.job import Job
from zerocore.launcher.machine import Machine
from zerocore.launcher.ranks import RankPlan, plan_rank
from zerocore.launcher.relay import Relay
from zerocore.launcher.supervisor import Supervisor

if TYPE_CHECKING:
    from torch.distributed import TCPStore


def host_store(job: Job) -> tuple[Job, "TCPStore"]:
    """Serve the store where ranks meet, for as long as it is kept. The job gets the real port.

    Holding the port from the start, rather than finding a free one for rank 0 to take later, leaves
    no moment in which another job could take it.
    """
    from torch.distributed import TCPStore

    clients = job.world_size + len(job.nodes)
    reserve_descriptors(clients, f"Serving the store of {job.world_size} ranks")
    private = is_loopback(job.master_addr)
    both_families = not private and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (job.master_addr if private else "", job.master_port),
            family=socket.AF_INET6 if both_families or ":" in job.master_addr else socket.AF_INET,
            dualstack_ipv6=both_families,
        )
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {job.master_port} of {job.nodes[0].host}: "
            f"{os.strerror(error.errno or 0)}. Choose another with --master_port."
        ) from None
    port = listener.getsockname()[1]
    store = TCPStore(
        job.master_addr if private else "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return dataclasses.replace(job, master_port=port), store


def run_only_node(job: Job) -> Failure | None:
    """Run a job of one node, with a store that ends with it."""
    job, _store = host_store(job)
    return run_node(job, 0, Supervisor(job.grace_period, job.save_timeout))


def run_node(job: Job, node_rank: int, supervisor: Supervisor) -> Failure | None:
    try:
        ranks = start_ranks(job, node_rank, Machine.detect())
    except ZerocoreError as error:
        return failure_to_start(job.nodes[node_rank].host, error)
    return supervisor.run(ranks)


def failure_to_start(host: str, error: ZerocoreError) -> Failure:
    summary = f"The ranks on {host} did not start. {error}"
    return Failure(Blame.OWN, summary, status=2, is_final=True)


def start_ranks(job: Job, node_rank: int, machine: Machine) -> list[Child]:
    node = job.nodes[node_rank]
    inherited = {**os.environ, **_gloo_settings(job, node_rank)}
    plans = [plan_rank(job, node_rank, i, machine, inherited) for i in range(len(node.slots))]
    return [_Rank(plan, node.host) for plan in plans]


def _gloo_settings(job: Job, node_rank: int) -> dict[str, str]:
    """For the groups that a script makes before zerocore runs. See Note [Gloo's interface]."""
    if len(job.nodes) == 1 or is_loopback(job.master_addr):
        return {}
    address = interface.address_towards(job.master_addr)
    if address is None and node_rank == 0:
        address = interface.address_towards(job.nodes[1].host)
    # The hostfile may have names that only ssh knows. The ranks then ask their peers.
    return interface.gloo_settings(address, os.environ) if address else {}


def _open_log(plan: RankPlan) -> int | None:
    if plan.log_file is None:
        return None
    try:
        plan.log_file.parent.mkdir(parents=True, exist_ok=True)
        return os.open(plan.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {plan.log_file}: {error.strerror}. "
            "Give --enable_each_rank_log another folder."
        ) from None


class _Rank(Child):
    def __init__(self, plan: RankPlan, host: str) -> None:
        self._group = guard.front_process_group()

        def place() -> None:
            os.setpgid(0, self._group)
            if plan.cores:
                os.sched_setaffinity(0, plan.cores)

        log = _open_log(plan)
        relay = Relay(2 if log is None else log)
        name = f"rank {plan.rank} on {host}"
        super().__init__(name, plan.command, relay, place, env=plan.environment, stdout=log)

    def stop(self, number: int) -> None:
        if number == signal.SIGINT and self._is_in_foreground():
            # Ctrl-C has reached it already, and a second one would interrupt its clean-up.
            self.stopped = self.is_running
        else:
            super().stop(number)

    def _is_in_foreground(self) -> bool:
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == self._group
        return False
