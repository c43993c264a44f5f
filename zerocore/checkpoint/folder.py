"""A folder of checkpoints: finding a tag, replacing files durably, and cleaning up.

Note [Generations]
------------------
A folder cannot be renamed over another, so a save never changes data that a manifest names. It
writes a new *generation* folder inside the tag's, and *publishes* it by replacing the tag's
manifest. A generation that no manifest names, and that no running save has locked, is garbage.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from zerocore.checkpoint.manifest import GENERATION, MANIFEST, read_manifest
from zerocore.errors import CheckpointError

Folder = str | os.PathLike[str]

LATEST = "latest"
DRAFTS = "drafts"  # In a generation, until the sweep that ends its save.
_LOCK = f"{DRAFTS}/lock"


def tag_folder(root: Path, tag: str) -> Path:
    """The folder of a tag, which must be inside `root`."""
    path = PurePosixPath(tag)
    leaves = path.is_absolute() or ".." in path.parts
    if leaves or not path.parts or tag != tag.strip() or not tag.isprintable():
        raise CheckpointError(
            f"The tag {tag!r} does not name a folder inside {root}. Use one like 'global_step100'."
        )
    return root / path


def find_tag(root: Path, tag: str | None) -> Path | None:
    """The folder of `tag`, else of the tag in `latest`, else `root` if it is a tag's folder."""
    source = ""
    if tag is None and (root / LATEST).is_file():
        tag = (root / LATEST).read_text(errors="replace").strip()
        source = f", which {root / LATEST} names,"
    if tag is None:
        return root if (root / MANIFEST).exists() or deepspeed_files(root) else None
    folder = tag_folder(root, tag)
    if not (folder / MANIFEST).exists() and not deepspeed_files(folder):
        tags = sorted(path.parent.name for path in root.glob(f"*/{MANIFEST}"))
        raise CheckpointError(
            f"There is no checkpoint with the tag {tag!r}{source} in {root}: {folder / MANIFEST} "
            f"is missing. Tags that can be loaded: {', '.join(tags) or 'none'}."
        )
    return folder


def require_tag(root: Path, tag: str | None) -> Path:
    """As `find_tag`, for a caller that cannot go on without a checkpoint."""
    if (folder := find_tag(root, tag)) is None:
        raise CheckpointError(
            f"{root} has no `{LATEST}` file, and is not a tag's folder. Name the folder that "
            "save_checkpoint was given, or one of its tags."
        )
    return folder


def deepspeed_files(folder: Path) -> list[Path]:
    """The files in which DeepSpeed has saved a model."""
    return sorted(folder.glob("*_model_states.pt"))


@contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which is on the disk once the block ends."""
    try:
        with open(path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not name its file.
        raise


@contextmanager
def replaced_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block completes."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with durable_file(draft) as file:
            yield file
        replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def replace(draft: Path, path: Path) -> None:
    """Rename, durably."""
    os.replace(draft, path)
    sync_folder(path.parent)


def make_folder(path: Path) -> None:
    """Make a folder and its parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Put a folder's list of names on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such call.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(generation: Path) -> Iterator[None]:
    """Make a generation's folder, and keep other saves from sweeping it during the block."""
    make_folder(generation / DRAFTS)
    with open(generation / _LOCK, "a+b") as file:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(file, fcntl.LOCK_SH)
        yield
        with suppress(OSError):  # Closing is not enough if a loader has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def generations(parent: Path) -> list[Path]:
    """The generations of all tags in `parent`, oldest first."""
    found = [path for path in parent.glob("*/generation-*") if GENERATION.match(path.name)]
    return sorted(found, key=serial_of)


def serial_of(generation: Path) -> int:
    """A generation's place in the order of saves."""
    return int(generation.name.split("-")[1])


def is_published(generation: Path) -> bool:
    """Whether a manifest names the generation, or may: nothing is deleted in doubt."""
    manifest = generation.parent / MANIFEST
    if MANIFEST not in os.listdir(generation.parent):
        return False
    if sum(bool(GENERATION.match(name)) for name in os.listdir(generation.parent)) == 1:
        return True  # The usual case, which is not worth reading every tag's manifest for.
    try:
        return read_manifest(manifest).generation == generation.name
    except CheckpointError:
        return True


def sweep(parent: Path, keep: Collection[str]) -> None:
    """Delete the garbage of all tags in `parent`, except the generations named in `keep`."""
    for generation in generations(parent):
        if _is_locked(generation):
            continue
        if generation.name not in keep and not is_published(generation):
            discard(generation)
        elif (generation / DRAFTS).exists():
            with suppress(FileNotFoundError):  # Another node was faster.
                shutil.rmtree(generation / DRAFTS)


def prune(parent: Path, keep_last: int, latest: Path | None) -> None:
    """Delete all but the last tags that were saved, sparing `latest`."""
    published = [path for path in generations(parent) if not path.parent.is_symlink()]
    published = [path for path in published if is_published(path)]
    for generation in published[:-keep_last]:
        if latest is None or generation.parent.resolve() != latest.resolve():
            (generation.parent / MANIFEST).unlink(missing_ok=True)
            sync_folder(generation.parent)
            discard(generation)


def discard(generation: Path) -> None:
    """Delete a generation, and its tag's folder if that leaves it empty."""
    with suppress(FileNotFoundError):  # Another node was faster.
        shutil.rmtree(generation)
    with suppress(OSError):
        generation.parent.rmdir()


def _is_locked(generation: Path) -> bool:
    try:
        with open(generation / _LOCK, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
