"""A folder of checkpoints: finding its tags and their generations.

Note [Generations]
------------------
A folder cannot be renamed over another, so a save never changes data that a manifest names. It
writes a new *generation* folder inside the tag's, and *publishes* it by replacing the tag's
manifest. Note [Claims] says how the others are deleted.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from zerocore.checkpoint import files
from zerocore.checkpoint.manifest import GENERATION, MANIFEST, read_manifest
from zerocore.errors import CheckpointError

Folder = str | os.PathLike[str]

LATEST = "latest"
DRAFTS = "drafts"  # In a generation, until the sweep that ends its save.
MAX_TAG_BYTES = 4096  # No path is longer.


def to_read(given: Folder) -> Path:
    """The folder that a caller has named to read from. It need not exist."""
    if (path := _local(given)).is_file():
        raise CheckpointError(
            f"{path} is a file. Name the folder that save_checkpoint was given, or one of its tags."
        )
    return path


def to_write(given: Folder) -> Path:
    """The folder that a caller has named to write to."""
    if isinstance(given, str) and not given.strip():
        raise CheckpointError(
            f"{given!r} names no folder to write to. Name one, or '.' for the working directory."
        )
    return _local(given)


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
    if tag is None and (tag := _latest(root)) is not None:
        source = f", which {root / LATEST} names,"
    if tag is None:
        return root if _is_checkpoint(root) else None
    folder = tag_folder(root, tag)
    if not _is_checkpoint(folder):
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


def generations(parent: Path) -> list[Path]:
    """The generations of all tags in `parent`, oldest first."""
    return _in_order(parent.glob("*/generation-*"))


def generations_of(tag: Path) -> list[Path]:
    """The generations of one tag, oldest first."""
    return _in_order(tag.glob("generation-*"))


def label(generation: Path) -> str:
    """`tag/generation`, since the copy of a tag has a generation of the same name."""
    return f"{generation.parent.name}/{generation.name}"


def serial_of(generation: Path) -> int:
    """A generation's place in the order of saves."""
    return int(generation.name.split("-")[1])


def is_published(generation: Path) -> bool:
    """Whether a manifest names the generation, or may: nothing is deleted in doubt."""
    manifest = generation.parent / MANIFEST
    try:
        names = os.listdir(generation.parent)  # On NFS a listing is fresher than a look-up.
    except FileNotFoundError:
        return False
    if generation.name not in names or not (MANIFEST in names or files.is_unfinished(manifest)):
        return False
    if sum(bool(GENERATION.match(name)) for name in names) == 1:
        return True  # The usual case, which is not worth reading every tag's manifest for.
    try:
        return read_manifest(manifest).generation == generation.name
    except CheckpointError:
        return True


def _in_order(found: Iterable[Path]) -> list[Path]:
    return sorted((path for path in found if GENERATION.match(path.name)), key=serial_of)


def _local(given: Folder) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise CheckpointError(f"{given!r} is not a folder's path. Pass a string or a Path.")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(given)):  # `Path` drops the second slash.
        raise CheckpointError(
            f"{given} is a URL, and a folder is needed. Mount the bucket and name the mount's "
            "folder, or use a local folder and copy it."
        )
    return Path(given)


def _latest(root: Path) -> str | None:
    try:
        content = files.read(root / LATEST, MAX_TAG_BYTES)
        return None if content is None else content.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise CheckpointError(f"Cannot read {root / LATEST}. Save it as UTF-8 text.") from None


def _is_checkpoint(folder: Path) -> bool:
    return files.exists(folder / MANIFEST) or bool(deepspeed_files(folder))
