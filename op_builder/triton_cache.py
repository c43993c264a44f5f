"""Where Triton keeps zerocore's compiled kernels.

Triton's own default is in the home directory. That may be read-only, and where nodes share it, one
replaces a file that another is reading. Ranks of one node can share a folder, since Triton renames
whole files into place.
"""

import contextlib
import os
import socket
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from triton import knobs

from zerocore.cache import cache_directory

_lock = threading.RLock()  # Two threads must not restore each other's setting.


@contextlib.contextmanager
def own_cache() -> Iterator[None]:
    """Compile into this node's folder within the block, unless the user has named one."""
    with _lock, knobs.cache.scope():
        is_named = os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME")
        if not is_named and (directory := _node_directory()):
            knobs.cache.dir = str(directory)
        yield


def _node_directory() -> Path | None:
    parents = [Path(tempfile.gettempdir()), cache_directory().absolute()]
    if os.environ.get("ZEROCORE_CACHE_DIR"):
        parents.reverse()
    # With the node's name, since either parent may be on the network.
    name = f"zerocore-triton-{os.getuid()}-{socket.gethostname()}"
    return next((parent / name for parent in parents if _make_usable(parent / name)), None)


def _make_usable(directory: Path) -> bool:
    """Triton loads libraries from it, so it must allow that, and nobody else may write there."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status, mount = directory.lstat(), os.statvfs(directory)
    except OSError:
        return False
    return (
        stat.S_ISDIR(status.st_mode)
        and status.st_uid == os.getuid()
        and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        and not mount.f_flag & os.ST_NOEXEC
        and os.access(directory, os.W_OK)
    )
