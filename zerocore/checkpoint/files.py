"""Writing and replacing files durably, on disks and on the mounts of object stores.

Note [Without rename]
---------------------
An object store's mount may refuse to rename, append, lock or overwrite, and a kill may leave a
file cut short. So every file is written once, from start to end. Where `publish` cannot rename, it
first writes the new content to a *journal* beside the file, with a checksum. If the file is then
missing or only the start of that content, `read` gives the journal's.
"""

import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from zerocore.errors import CheckpointError

#: Of a file that is read whole. The manifest is the largest.
MAX_BYTES = 2**30

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_REFUSED = (*_UNSUPPORTED, errno.EACCES, errno.EEXIST, errno.EPERM, errno.EXDEV)


def checksum(data: Any) -> str:
    """The checksum of any buffer."""
    return xxhash.xxh3_64_hexdigest(data)


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which is on the disk once the block ends."""
    try:
        with open(path, "wb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not name its file.
        raise


def write(path: Path, content: bytes) -> Path:
    """Write a new file durably, and return its path."""
    with durable_file(path) as file:
        file.write(content)
    return path


def write_pickle(value: Any, file: BinaryIO) -> None:
    """As `torch.save`, which hides a failed write behind the failure to close its archive."""
    try:
        torch.save(value, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def move(source: Path, path: Path) -> None:
    """Rename a file of any size over `path`. Where that is refused, a kill can cut it short."""
    if not _renamed(source, path):
        with open(source, "rb") as file:
            _rewrite(path, file)
        with suppress(PermissionError):  # Not every mount may delete.
            source.unlink()


def publish(draft: Path, path: Path) -> None:
    """Give `path` the draft's content. After a kill, `read` gives the old content or the new."""
    if not _renamed(draft, path):
        finish(path)
        content = draft.read_bytes()
        _rewrite(_journal_of(path), io.BytesIO(f"{checksum(content)}\n".encode() + content))
        _rewrite(path, io.BytesIO(content))
    _drop_journal(path)


def finish(path: Path) -> None:
    """Do what a `publish` that was killed has left undone."""
    if (content := _unfinished(path, MAX_BYTES)) is not None:
        _rewrite(path, io.BytesIO(content))
    _drop_journal(path)


def unpublish(path: Path) -> None:
    """Delete a published file, durably."""
    path.unlink(missing_ok=True)
    _journal_of(path).unlink(missing_ok=True)
    sync_folder(path.parent)


def read(path: Path, limit: int = MAX_BYTES) -> bytes | None:
    """What was published at `path`, if anything was. Raises if it is over `limit` bytes."""
    content = _unfinished(path, limit)
    return _read(path, limit) if content is None else content


def exists(path: Path) -> bool:
    """Whether anything was published at `path`."""
    return path.is_file() or is_unfinished(path)


def is_unfinished(path: Path) -> bool:
    """Whether a kill has left the content of `path` in its journal."""
    return _unfinished(path, MAX_BYTES) is not None


def make_folder(path: Path) -> None:
    """Make a folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Put a folder's list of names on the disk."""
    with suppress(FileNotFoundError):  # In an object store a folder goes with its last file.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _renamed(source: Path, path: Path) -> bool:
    """Rename durably, unless the file system refuses."""
    try:
        os.replace(source, path)
    except OSError as error:
        if error.errno in _REFUSED:
            return False
        raise
    sync_folder(path.parent)
    return True


def _rewrite(path: Path, source: BinaryIO) -> None:
    def copy() -> None:
        source.seek(0)
        with durable_file(path) as file:
            shutil.copyfileobj(source, file, 2**20)

    try:
        copy()
    except OSError as error:
        if error.errno not in _REFUSED or not path.exists():
            raise
        try:
            path.unlink(missing_ok=True)
        except PermissionError:
            raise CheckpointError(
                f"{path} can be neither overwritten nor deleted. Check its permissions, or mount "
                "the bucket so that one of the two is allowed."
            ) from error
        copy()
    sync_folder(path.parent)


def _journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.journal")


def _drop_journal(path: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):  # Beside a whole file it is ignored.
        _journal_of(path).unlink()


def _unfinished(path: Path, limit: int) -> bytes | None:
    """The journal's content, if it is whole and the file has less of it."""
    if (journal := _read(_journal_of(path), limit + len(checksum(b"")) + 1)) is None:
        return None
    expected, _, content = journal.partition(b"\n")
    written = _read(path, limit) or b""
    is_cut_short = written != content and content.startswith(written)
    return content if is_cut_short and checksum(content).encode() == expected else None


def _read(path: Path, limit: int) -> bytes | None:
    if not path.is_file():  # A pipe or a device might never end.
        return None
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > limit:
            raise CheckpointError(
                f"{path} has {size:,} bytes, and the limit is {limit:,}. Is it the right file?"
            )
        return file.read()
    return None
