"""Stopping a save at its n-th file operation, as seen from outside zerocore."""

import contextlib
import errno
import io
import itertools
import os
import sys

_OF_THE_SYSTEM = {
    "open",
    "mkdir",
    "fsync",
    "replace",
    "rename",
    "unlink",
    "rmdir",
    "chmod",
    "flock",
}


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def before_each_file_operation(action):
    """Call `action(n)` before the n-th one of this thread. If it raises, so does the operation."""
    counter = itertools.count()

    def profile(frame, event, function):
        if event != "c_call":
            return
        owner, name = getattr(function, "__self__", None), function.__name__
        is_write = isinstance(owner, io.BufferedWriter) and name in ("write", "flush")
        if is_write or (
            name in _OF_THE_SYSTEM and function.__module__ in ("posix", "io", "_io", "fcntl")
        ):
            action(next(counter))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def at(number, fault):
    return before_each_file_operation(lambda n: n == number and fault())
