"""Several hosts on one machine: network namespaces, joined by a link that can be made slow.

The namespaces have no names. Each is held by a process that reads a pipe from this one, so none
is left however this one ends, and nothing outside them is changed.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
_RELAY = Path(__file__).with_name("relay.py")
_HOLD = ["sh", "-c", "echo; exec cat"]
# Anyone but root becomes root in a user namespace first.
_IS_ROOT = os.geteuid() == 0


class NoNamespacesError(RuntimeError):
    """This machine, or this user, cannot make the network."""


@dataclass(frozen=True)
class Host:
    pid: int  # Of the process that holds its namespaces.
    address: str = ""

    def command(self, *words: str) -> list[str]:
        """`words` as a command that runs on this host, in the present folder."""
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        spaces = ["--net", "--uts", "--mount", f"--wd={os.getcwd()}"]
        return ["nsenter", f"--target={self.pid}", *user, *spaces, *words]

    def run(self, script: str) -> None:
        done = subprocess.run(self.command("sh", "-ec", script), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{script}` failed in a namespace: {done.stderr.strip()}")

    def enter(self) -> None:
        """Move this process, which must have one thread, to the host."""
        libc = ctypes.CDLL(None, use_errno=True)
        folder = os.getcwd()
        for kind in ([] if _IS_ROOT else ["user"]) + ["net", "uts", "mnt"]:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"Cannot enter a {kind} namespace")
        os.chdir(folder)


class Network:
    """Hosts at 10.0.0.1 and up. Only a `relayed` one can delay, as many kernels lack netem."""

    def __init__(self, size: int, relayed: bool = False) -> None:
        if missing := [
            name for name in ("unshare", "nsenter", "ip", "tc") if not shutil.which(name)
        ]:
            raise NoNamespacesError(
                f"{missing[0]} is not on PATH. Run .ci/setup-sshd, and add /usr/sbin to PATH."
            )
        with ExitStack() as self._processes:
            unshare = ["unshare", "--net", "--uts", "--mount"]
            user = [] if _IS_ROOT else ["--map-root-user"]
            switch = Host(self._start([*unshare, *user, *_HOLD]).pid)
            self.hosts = [
                Host(self._start(switch.command(*unshare, *_HOLD)).pid, f"10.0.0.{index + 1}")
                for index in range(size)
            ]
            if relayed:
                self._join_by_relay(switch)
            else:
                self._join_by_bridge(switch)
            for host in self.hosts:
                host.run(
                    f"ip address add {host.address}/24 dev {INTERFACE}; "
                    f"ip link set {INTERFACE} up; ip link set lo up"
                )
            self._processes = self._processes.pop_all()

    def pace(self, bytes_per_second: float) -> None:
        """From now on, each host sends no faster than this."""
        limits = f"rate {8 * bytes_per_second:.0f}bit burst 72kb limit 16mb"
        for host in self.hosts:
            host.run(f"tc qdisc replace dev {INTERFACE} root tbf {limits}")

    def delay(self, seconds: float) -> None:
        """From now on, each packet takes this long from one host to another."""
        os.write(self._relay.stdin.fileno(), f"{seconds}\n".encode())
        self._relay.stdout.readline()

    def close(self) -> None:
        self._processes.close()

    def _join_by_bridge(self, switch: Host) -> None:
        switch.run("ip link add name switch up type bridge")
        for index, host in enumerate(self.hosts):
            switch.run(
                f"ip link add name port{index} mtu 9000 master switch up type veth "
                f"peer name {INTERFACE} mtu 9000 netns {host.pid}"
            )

    def _join_by_relay(self, switch: Host) -> None:
        addresses = [host.address for host in self.hosts]
        self._relay = self._start(switch.command(sys.executable, "-I", str(_RELAY), *addresses))
        for index, host in enumerate(self.hosts):
            # Large packets, so that the relay takes little of the cores that the ranks use.
            switch.run(f"ip link set port{index} netns {host.pid} name {INTERFACE} mtu 65000")

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        """A process that prints a line when it is ready, and ends with its input."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._processes.enter_context(subprocess.Popen(command, **pipes))
        self._processes.callback(process.kill)  # A fork of this process may hold the pipe too.
        if not process.stdout.readline():
            reason = process.stderr.read().decode().strip().rpartition("\n")[2]
            raise NoNamespacesError(
                f"Cannot make a network of namespaces: {reason}. Run as root, outside a container "
                "or in a privileged one."
            )
        return process
