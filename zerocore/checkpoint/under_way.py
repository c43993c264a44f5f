"""Telling the launcher that a save is under way, so that it lets the save finish.

A process that saves holds an empty memory file open, whose name the launcher finds in /proc. So
nothing has to be passed down through the script's wrappers, and nothing outlasts the process.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_NAME = "zerocore-saving"
_serials = itertools.count()


@contextmanager
def saving() -> Iterator[None]:
    """A block, or a function, that is a save under way."""
    descriptor = os.memfd_create(f"{_NAME}-{os.getpid()}-{next(_serials)}")
    try:
        yield
    finally:
        os.close(descriptor)


def saves_of(pid: int) -> set[str]:
    """A name for each save under way in that process. A forked child has none of its parent's."""
    targets = set()
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):  # It has just been closed.
                targets.add(os.readlink(descriptor))
    return {target for target in targets if f"memfd:{_NAME}-{pid}-" in target}
