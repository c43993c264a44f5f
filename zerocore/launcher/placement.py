"""Turn the launcher's flags into a job."""

import argparse
import os
import re
import socket
import sys
import time
from pathlib import Path

from zerocore.errors import ConfigError
from zerocore.launcher import hosts, ssh
from zerocore.launcher.job import Job, Node
from zerocore.launcher.machine import Machine

_DEFAULT_HOSTFILE = "/job/hostfile"
_DEFAULT_PORT = 29500


def plan_job(options: argparse.Namespace, exports: dict[str, str]) -> Job:
    program = _program(options)
    nodes = _choose_nodes(options)
    if options.node_rank >= len(nodes):
        raise ConfigError(
            f"--node_rank is {options.node_rank}, but the job has {len(nodes)} node(s). "
            "Give every node the same --hostfile, and number them from 0."
        )
    alone = len(nodes) == 1
    log_prefix = None
    if options.enable_each_rank_log not in (None, "None"):  # DeepSpeed's default is that word.
        log_prefix = str(
            Path(options.enable_each_rank_log, time.strftime("%Y%m%d%H%M%S")).absolute()
        )
    return Job(
        nodes=nodes,
        program=program,
        arguments=options.command[1:],
        pass_local_rank=not options.no_local_rank,
        alias_deepspeed=not options.no_deepspeed_alias,
        master_addr=options.master_addr
        or ("127.0.0.1" if alone else _first_address(nodes, options)),
        master_port=options.master_port or (0 if alone else _DEFAULT_PORT),
        exports=exports,
        bind_cores=options.bind_cores_to_rank or options.bind_core_list is not None,
        core_list=options.bind_core_list,
        log_prefix=log_prefix,
        grace_period=options.grace_period,
        save_timeout=options.save_timeout,
        connection_timeout=options.connection_timeout,
        max_restarts=options.max_restarts,
    )


def _program(options: argparse.Namespace) -> list[str]:
    script = options.command[0]
    if options.no_python:
        return [script]
    if options.module:
        return [sys.executable, "-u", "-m", script]
    # Other nodes may have a script that this one lacks.
    if not _hostfile(options) and not os.path.exists(script):
        raise ConfigError(
            f"There is no script {script!r}. For a module add --module, for a program add "
            "--no_python, and for the commands see `zerocore --help`."
        )
    return [sys.executable, "-u", script]


def _hostfile(options: argparse.Namespace) -> Path | None:
    if options.hostfile is None:
        return Path(_DEFAULT_HOSTFILE) if os.path.isfile(_DEFAULT_HOSTFILE) else None
    # Scripts pass these to keep DeepSpeed on one node.
    return None if options.hostfile in ("", "None", os.devnull) else Path(options.hostfile)


def _choose_nodes(options: argparse.Namespace) -> list[Node]:
    if hostfile := _hostfile(options):
        pool = hosts.read_hostfile(hostfile)
    elif options.launcher == "slurm":
        raise ConfigError(
            "--launcher slurm needs a --hostfile. To let SLURM place the ranks, run "
            "`srun python SCRIPT` instead: zerocore reads its variables."
        )
    else:
        pool = {"localhost": _local_slots(options, Machine.detect())}
    if options.include:
        chosen = hosts.include(pool, options.include)
    elif options.exclude:
        chosen = hosts.exclude(pool, options.exclude)
    else:
        chosen = hosts.take_first(pool, options.num_nodes, options.num_gpus)
    return [Node(host, [pool[host].index(s) for s in slots]) for host, slots in chosen.items()]


def _local_slots(options: argparse.Namespace, machine: Machine) -> list[int]:
    if machine.devices:
        return machine.device_numbers()
    if machine.device_variables:
        raise ConfigError(f"No device is visible. Check {machine.device_variables[0]}.")
    # The CPU takes as many ranks as are asked for.
    included = [
        int(number) + 1 for number in re.findall(r"[:,]\s*(\d{1,3})", options.include or "")
    ]
    return list(range(options.num_gpus or max(included, default=1)))


def _first_address(nodes: list[Node], options: argparse.Namespace) -> str:
    host = nodes[0].host
    if options.launcher == "ssh" and not options.no_ssh:
        host = ssh.real_host_name(host, options)
    if hosts.is_loopback(host) and not all(hosts.is_loopback(node.host) for node in nodes):
        return socket.gethostname()
    return host
