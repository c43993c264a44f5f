"""Folders that refuse what the mounts of object stores do. Python's audit events see every call."""

import contextlib
import errno
import functools
import os
import sys

DISK = ()
OBJECT_STORE = ("rename", "link", "chmod", "lock", "append")
NO_OVERWRITE = (*OBJECT_STORE, "overwrite")
NO_DELETE = (*OBJECT_STORE, "delete")

_OPERATIONS = {
    "os.rename": "rename",
    "os.link": "link",
    "os.symlink": "link",
    "os.chmod": "chmod",
    "os.truncate": "append",
    "os.remove": "delete",
    "fcntl.flock": "lock",
    "fcntl.lockf": "lock",
}
_mounts = {}


@contextlib.contextmanager
def mounted(folder, refused):
    """In this block these operations fail inside `folder`, for all threads of this process."""
    if refused:
        _install_hook()
    _mounts[str(folder)] = refused
    try:
        yield
    finally:
        del _mounts[str(folder)]


@functools.cache
def _install_hook():
    sys.addaudithook(_refuse)  # It cannot be removed.


def _refuse(event, arguments):
    if not _mounts or not (event == "open" or event in _OPERATIONS):
        return
    target = arguments[0]
    path = os.path.realpath(f"/proc/self/fd/{target}" if isinstance(target, int) else target)
    operation = _OPERATIONS.get(event) or _kind_of_opening(path, flags=arguments[2])
    for folder, refused in _mounts.items():
        if operation in refused and os.fsdecode(path).startswith(folder + os.sep):
            code = errno.ENOSYS if operation in ("rename", "lock") else errno.EPERM
            raise OSError(code, os.strerror(code), path)


def _kind_of_opening(path, flags):
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return "read"
    if flags & os.O_APPEND or not flags & os.O_TRUNC:
        return "append"
    return "overwrite" if os.path.exists(path) else "create"
