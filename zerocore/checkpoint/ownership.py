"""Temporary files whose names say which process made them, so that another can clear them away.

Locks would not do: many shared file systems have none, or only among the processes of one host.
"""

import enum
import functools
import os
import re
import secrets
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from zerocore.checkpoint.files import checksum

_IDLE_SECONDS = 3600  # A working process finishes a file far more often than this.

_in_use: set[str] = set()


class Owner(enum.Enum):
    """What is known of the process that made a file."""

    WORKING = enum.auto()
    GONE = enum.auto()
    ELSEWHERE = enum.auto()  # On another host or in another container, and perhaps working.


@contextmanager
def owned(parent: Path, kind: str) -> Iterator[Path]:
    """A new path in `parent`, whose owner is working until the block ends."""
    name = f".{kind}-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
    _in_use.add(name)
    try:
        yield parent / name
    finally:
        _in_use.remove(name)


def ownerless(parent: Path, kind: str) -> Path:
    """A new path in `parent`, whose owner counts as gone on every host."""
    return parent / f".{kind}-{_machine()}-0-{secrets.token_hex(4)}"


def owned_paths(parent: Path, kind: str) -> Iterator[tuple[Path, Owner]]:
    """All that `owned` and `ownerless` have named in `parent`."""
    pattern = re.compile(rf"\.{kind}-([0-9a-f]{{16}})-(\d{{1,7}})-[0-9a-f]{{8}}")
    for path in sorted(parent.glob(f".{kind}-*")):
        if found := pattern.fullmatch(path.name):
            yield path, _owner(path, machine=found[1], pid=int(found[2]))


def are_idle(paths: Iterable[Path]) -> bool:
    """Whether none has changed for so long that its owner must be gone."""
    try:
        return all(path.stat().st_mtime < time.time() - _IDLE_SECONDS for path in paths)
    except FileNotFoundError:  # Someone has just moved it.
        return False


def _owner(path: Path, machine: str, pid: int) -> Owner:
    if pid == 0:
        return Owner.GONE
    if machine != _machine():
        return Owner.ELSEWHERE
    is_working = path.name in _in_use if pid == os.getpid() else _is_running(pid)
    return Owner.WORKING if is_working else Owner.GONE


@functools.cache
def _machine() -> str:
    """The same for the processes that know one another by their ids."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += (
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            os.readlink("/proc/self/ns/pid"),
        )
    return checksum(ascii(marks).encode())


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:  # Another user's process may be hidden.
        return psutil.pid_exists(pid)
