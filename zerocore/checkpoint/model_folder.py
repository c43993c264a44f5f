"""Putting a model's files into a folder that may hold another model, or have other writers."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zerocore.checkpoint import files
from zerocore.checkpoint.ownership import Owner, are_idle, owned, owned_paths
from zerocore.errors import CheckpointError
from zerocore.log import logger

# The names that `from_pretrained` looks for, in its order of preference.
SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"

_DRAFTS = "zerocore-drafts"
_LOCK = ".zerocore-lock"


def shard_names(whole: str, count: int) -> list[str]:
    """The names of the files of a model that would be `whole` as one file."""
    stem, suffix = os.path.splitext(whole)
    names = [f"{stem}-{i + 1:05}-of-{count:05}{suffix}" for i in range(count)]
    return names if count > 1 else [whole]


def index_name(whole: str) -> str:
    """The name of the file that says which shard has each tensor."""
    return f"{whole}.index.json"


def check_has_no_adapter(output: Path) -> None:
    """Raise if `from_pretrained` would apply another model's adapter to what is written."""
    if (adapter := output / "adapter_config.json").exists():
        raise CheckpointError(
            f"from_pretrained would load {adapter} with the new model. Export to another folder, "
            "or move the adapter away."
        )


def write_state_dict(state: dict[str, Any], path: Path) -> None:
    """Replace `path` by a pickle, once all of it has been written."""
    files.make_folder(path.parent)
    with _drafts_in(path.parent) as drafts:
        with files.durable_file(drafts / path.name) as file:
            files.write_pickle(state, file)
        files.move(drafts / path.name, path)
    _make_preferred(path.parent, path.name)


def replace_model(
    output: Path, whole: str, write_drafts: Callable[[Path], None], identity: str
) -> None:
    """Replace the model in `output` by the files that `write_drafts` puts in the given folder.

    Callers with the same `identity` write the same files. Those that come together write them
    once if the file system has locks, and otherwise never delete what another has written.
    """
    files.make_folder(output)
    with _turn(output / _LOCK, identity.encode()) as is_needed:
        if is_needed:
            with _drafts_in(output) as drafts:
                write_drafts(drafts)
                _move_in(drafts, output, whole)
            _make_preferred(output, whole)


def _move_in(drafts: Path, output: Path, whole: str) -> None:
    index = index_name(whole)
    names = sorted(os.listdir(drafts), key=lambda name: name == index)
    if files.read(output / index) != files.read(drafts / index):
        (output / index).unlink(missing_ok=True)  # Or it might join old shards with new ones.
    for name in names:
        files.move(drafts / name, output / name)
    for path in _weights_in(output, whole):
        if path.name not in names:
            path.unlink(missing_ok=True)
    files.sync_folder(output)


def _weights_in(output: Path, whole: str) -> list[Path]:
    stem, suffix = map(re.escape, os.path.splitext(whole))
    pattern = re.compile(rf"{stem}(-\d+-of-\d+)?{suffix}(\.index\.json)?")
    return sorted(path for path in output.iterdir() if pattern.fullmatch(path.name))


def _make_preferred(output: Path, whole: str) -> None:
    """Set aside the weights that would be loaded in its place. They may be someone's only copy."""
    for path in _weights_in(output, SAFETENSORS) if whole == PICKLE else ():
        with suppress(FileNotFoundError):  # Another writer was faster.
            files.move(path, path.with_name(f"{path.name}.old"))
            path.unlink(missing_ok=True)  # If a mount could only copy it, that must not pass.
            logger.warning("%s would hide the new model, so it now ends in .old.", path)


@contextmanager
def _drafts_in(output: Path) -> Iterator[Path]:
    """An empty folder of this writer's own. Those that killed writers have left are deleted."""
    for path, owner in owned_paths(output, _DRAFTS):
        if owner is Owner.GONE or (owner is Owner.ELSEWHERE and are_idle([path, *path.glob("*")])):
            shutil.rmtree(path, ignore_errors=True)
    with owned(output, _DRAFTS) as drafts:
        try:
            drafts.mkdir()
            yield drafts
        finally:
            shutil.rmtree(drafts, ignore_errors=True)


@contextmanager
def _turn(lock: Path, identity: bytes) -> Iterator[bool]:
    """Wait for the writers before this one. False if one of them had the same `identity`.

    A writer deletes the lock before it signs it, so only those that were waiting see the signature.
    """
    descriptor, signature = -1, None
    try:
        with suppress(OSError):  # Not every file system has locks.
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            signature = os.pread(descriptor, len(identity), 0)
        yield signature != identity
        if signature is not None:
            with suppress(OSError):
                lock.unlink(missing_ok=True)
                os.pwrite(descriptor, identity, 0)
    finally:
        with suppress(OSError):
            os.close(descriptor)
        with suppress(OSError):
            lock.unlink()
