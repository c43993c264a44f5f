"""Start launchers from tests, and look at what they leave."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

# Only ever waited out by a test that fails.
PATIENCE = 120

LAUNCHER = [sys.executable, "-m", "zerocore"]

# Arguments that a shell, or a launcher's own parser, would be tempted to change.
AWKWARD = [
    "a b",
    "",
    '{"lr": 1e-3}',
    "it's",
    "$HOME ${local_rank}",
    "--",
    "--num",
    "-h",
    "*;",
    "é\n",
]

# For a script: start a child and a daemon that both ignore TERM, and publish all three ids.
START_FAMILY = """
        stubborn = "trap '' TERM; exec sleep 600"
        child = subprocess.Popen(["sh", "-c", stubborn])
        daemon = subprocess.check_output(
            ["sh", "-c", f"({stubborn}) >/dev/null & echo $!"], start_new_session=True
        )
        publish(f"family{rank}", [os.getpid(), child.pid, int(daemon)])
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def published(name):
    wait_until(Path(name).exists)
    return json.loads(Path(name).read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_node(supervisor):
    """As a power cut would: no process of the node gets to react to another's end."""
    for process in (supervisor.parent(), supervisor):
        process.suspend()
    for process in (supervisor.parent(), *supervisor.children(recursive=True), supervisor):
        process.kill()


class Launch:
    """One launcher, whose output goes to a file so that reading it never waits for a survivor."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = psutil.Popen(command, start_new_session=True, **streams | options)

    def wait(self):
        return self.process.wait(PATIENCE)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def last_line(self):
        return self.output.splitlines()[-1]


class Launches:
    def __init__(self, folder):
        self._folder = folder
        self._known = []

    def start(self, *arguments, launcher=LAUNCHER, **options):
        log = self._folder / f"launcher{len(self._known)}.log"
        launch = Launch([*launcher, *map(str, arguments)], log, **options)
        self._known.append(launch.process)
        return launch

    def families(self, ranks):
        """The processes of the ranks that ran START_FAMILY."""
        found = [psutil.Process(pid) for rank in ranks for pid in published(f"family{rank}")]
        self._known += found
        return found

    def close(self):
        for process in self._known:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]  # torchrun's outlive it.
                for member in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
