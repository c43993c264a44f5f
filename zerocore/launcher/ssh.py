"""Start each node over ssh.

Note [Lifeline]
The job travels as a line of JSON on ssh's standard input, so no shell sees the script's arguments
and no process list shows the exported values. The input then stays open, and carries a byte every
so often: zero, or a signal to stop the ranks with, plus AFTER_SAVES if no rank has failed. A node
whose input closes or falls silent stops.
"""

import argparse
import contextlib
import math
import os
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import threading

from zerocore.errors import ConfigError
from zerocore.launcher.exports import startup_variables
from zerocore.launcher.job import Job
from zerocore.launcher.outcome import RemoteChild
from zerocore.launcher.supervisor import Supervisor

AFTER_SAVES = 128
_PROBES = 5


def node_command(job: Job, node_rank: int, options: argparse.Namespace) -> list[str]:
    variables = [f"{name}={value}" for name, value in startup_variables(job.exports).items()]
    launcher = [sys.executable, "-m", "zerocore.launcher.remote", "ssh", str(node_rank)]
    steps = [["cd", os.getcwd()], ["exec", "env", *variables, *launcher]]
    if options.venv_script:
        steps.insert(1, [".", os.path.abspath(options.venv_script)])
    script = " && ".join(map(shlex.join, steps))
    return [*_ssh(options), "--", job.nodes[node_rank].host, script]


def real_host_name(host: str, options: argparse.Namespace) -> str:
    """What `host` stands for in ssh's config, since other programs do not know its aliases."""
    command = [*_ssh(options), "-G", "--", host]
    settings = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    names = (line.split()[1] for line in settings.splitlines() if line.startswith("hostname "))
    return next(names, host)


class Connection(RemoteChild):
    def __init__(self, job: Job, node_rank: int, command: list[str], owner: Supervisor) -> None:
        name = f"the connection to {job.nodes[node_rank].host}"
        super().__init__(name, command, stdin=subprocess.PIPE)
        self._owner = owner
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._feed_lifeline, args=(job,), daemon=True).start()

    def stop(self, number: int) -> None:
        if number == signal.SIGKILL:
            super().stop(number)
        elif self.is_running:
            self.stopped = True
            self._signals.put(number + AFTER_SAVES * self._owner.waits_for_saves)

    def _feed_lifeline(self, job: Job) -> None:
        """See Note [Lifeline]."""
        assert self.process.stdin is not None
        message = job.to_json().encode() + b"\n"
        with contextlib.suppress(OSError):
            while True:
                self.process.stdin.write(message)
                self.process.stdin.flush()
                try:
                    message = bytes([self._signals.get(timeout=job.connection_timeout / _PROBES)])
                except queue.Empty:
                    message = bytes(1)


def _ssh(options: argparse.Namespace) -> list[str]:
    if not shutil.which("ssh"):
        raise ConfigError("There is no ssh on PATH. Install it, or start each node with --no_ssh.")
    settings = {
        "BatchMode": "yes",  # Many connections cannot share one password prompt.
        "ControlPath": "none",  # A shared connection would hide this one's end from the node.
        "ConnectTimeout": math.ceil(options.connection_timeout),
        "ServerAliveInterval": math.ceil(options.connection_timeout / _PROBES),
        "ServerAliveCountMax": _PROBES - 1,
    }
    # ssh takes the first value that it is given, so the user's come first.
    return [
        "ssh",
        *(["-p", str(options.ssh_port)] if options.ssh_port else []),
        *options.launcher_args,
        *shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", "")),
        "-T",
        *(f"-o{name}={value}" for name, value in settings.items()),
    ]
