"""Deleting what saves have left behind, and old tags.

Note [Claims]
-------------
A generation that no manifest names may be garbage, another job's running save, or part of a tag
that is being copied in. So before a save makes a generation, or unpublishes one, it writes a
*claim* that names it. Only claimed generations are ever deleted, once the claim's owner has
finished or died. Claims lie beside the tags' folders, so the copy of a tag brings none along.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zerocore.checkpoint import files, folder
from zerocore.checkpoint.manifest import GENERATION, MANIFEST
from zerocore.checkpoint.ownership import Owner, are_idle, owned, owned_paths, ownerless
from zerocore.errors import CheckpointError
from zerocore.log import logger

_CLAIM = "zerocore-claim"


@contextmanager
def claimed(generation: Path) -> Iterator[None]:
    """After this block, a sweep deletes the generation unless it is published."""
    parent, content = generation.parents[1], os.fsencode(folder.label(generation))
    files.make_folder(parent)
    with owned(parent, _CLAIM) as claim:
        files.write(claim, content)
        try:
            yield
        except BaseException:  # No sweep of this save's follows, and the process may live on.
            with suppress(OSError):
                files.write(ownerless(parent, _CLAIM), content)
                claim.unlink()
            raise


def sweep(tag: Path, keep: Collection[str] = ()) -> None:
    """Delete the garbage of `tag` and the tags beside it, but for the labels in `keep`."""
    for claim, owner in owned_paths(tag.parent, _CLAIM):
        with _warning_of_failure(tag.parent):
            generation = _claimed_by(claim)
            if owner is Owner.GONE or (
                owner is Owner.ELSEWHERE and _is_given_up(claim, generation, tag)
            ):
                _settle(claim, generation, keep)


def prune(tag: Path, keep_last: int, root: Path) -> set[str]:
    """Unpublish all but the last tags of `tag`'s series, and return their generations' labels.

    The tag in `root`'s `latest` stays. A sweep then deletes the data.
    """
    pruned = set()
    with _warning_of_failure(tag.parent):
        latest = folder.find_tag(root, None)
        published = {
            path.parent: path
            for path in folder.generations(tag.parent)
            if _series(path.parent) == _series(tag)
            and not path.parent.is_symlink()
            and folder.is_published(path)
        }
        for old, generation in list(published.items())[:-keep_last]:
            if latest is None or old.resolve() != latest.resolve():
                with claimed(generation):
                    files.unpublish(old / MANIFEST)
                pruned.add(folder.label(generation))
    return pruned


def _series(tag: Path) -> list[str]:
    """What tags that differ in their digits alone have in common."""
    return re.split(r"\d+", tag.name)


def _claimed_by(claim: Path) -> Path | None:
    """None if the claim was cut short, and so before anything else was done."""
    text = os.fsdecode(files.read(claim, folder.MAX_TAG_BYTES) or b"")
    tag, _, name = text.partition("/")
    is_whole = GENERATION.fullmatch(name) and tag not in ("", ".", "..") and "\0" not in tag
    return claim.parent / tag / name if is_whole else None


def _is_given_up(claim: Path, generation: Path | None, tag: Path) -> bool:
    """A job that restarts on another host mostly saves the tag again that it died in."""
    if generation is None:
        return are_idle([claim])
    return generation.parent == tag or are_idle([claim, *generation.rglob("*")])


def _settle(claim: Path, generation: Path | None, keep: Collection[str]) -> None:
    if generation is not None and not generation.is_symlink():
        is_published = folder.is_published(generation)
        if not is_published and folder.label(generation) in keep:
            return
        files.finish(generation.parent / MANIFEST)
        _delete(generation / folder.DRAFTS, "*")
        if not is_published:
            _delete(generation, MANIFEST, "rank*.safetensors")
            _delete(generation.parent)
    claim.unlink(missing_ok=True)


def _delete(parent: Path, *patterns: str) -> None:
    """Delete these files, and their folder if that leaves it empty."""
    for path in [path for pattern in patterns for path in parent.glob(pattern)]:
        path.unlink(missing_ok=True)  # Another node may be faster.
    with suppress(OSError):
        parent.rmdir()


@contextmanager
def _warning_of_failure(parent: Path) -> Iterator[None]:
    """What cannot be deleted does not fail the save."""
    try:
        yield
    except (OSError, CheckpointError) as error:
        logger.warning("Old files remain in %s: %s", parent, error)
