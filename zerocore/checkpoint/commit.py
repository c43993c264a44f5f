"""The order of a save, which leaves the old checkpoint or the new one whenever it stops.

Every rank writes its own files. One rank on each disk, its *keeper*, does everything else; see
Note [Generations]. No keeper publishes until all files and drafts are on all disks, and none
deletes until all have published. Only the keepers learn what the ranks wrote.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from zerocore.checkpoint import folder
from zerocore.checkpoint.manifest import MANIFEST, Manifest
from zerocore.checkpoint.under_way import saving
from zerocore.checkpoint.writer import Contents, Slice, join, write_slices
from zerocore.comm.control import Control
from zerocore.errors import CheckpointError
from zerocore.log import logger

# Pipelines made for DeepSpeed run this file of the checkpoint's folder.
_EXPORT_SCRIPT = b"""#!/usr/bin/env python3
from zerocore.launcher.export import zero_to_fp32

raise SystemExit(zero_to_fp32())
"""


@dataclass(frozen=True)
class Destination:
    """Where a save goes, and from what shape of job."""

    root: Path
    tag: str
    save_latest: bool = True
    keep_last: int | None = None
    neighbours: tuple[int, ...] = (0,)  # The ranks that write to this rank's disk.
    data_parallel_size: int = 1
    model_parallel_size: int = 1

    @property
    def folder(self) -> Path:
        """The tag's folder."""
        return folder.tag_folder(self.root, self.tag)


@saving()
def commit(control: Control, destination: Destination, slices: Iterable[Slice]) -> None:
    """Write and publish a checkpoint. If this raises, it does on all ranks."""
    keeper = _Keeper(destination, control.rank)
    last, found = control.run(keeper.survey)
    name = f"generation-{int(control.max(last)) + 1:08}-{control.random_hex()}"
    generation = destination.folder / name
    surveys = control.gather(found or None, keeper.is_on_duty).values()
    published = {name: tag for found in surveys for name, tag in found.items()}

    control.run(lambda: keeper.clean(set(published)))
    with ExitStack() as lock:
        try:
            control.run(lambda: keeper.begin(generation, lock))
            own = control.run(lambda: write_slices(generation, control.rank, slices).encode())
            parts = control.gather(own, keeper.is_on_duty)
            control.run(lambda: keeper.draft(generation, parts))
            control.run(keeper.publish)
        except CheckpointError:
            with suppress(CheckpointError):  # Then the new generation may be in use, and stays.
                control.run(keeper.withdraw)
                control.run(lock.close)
                control.run(lambda: keeper.discard(generation))
            raise
    others = {name for name, tag in published.items() if tag != destination.folder.name}
    control.run(lambda: keeper.clean(others, destination.keep_last))


class _Keeper:
    """The steps that one rank runs for its disk. On the other ranks they do nothing."""

    def __init__(self, destination: Destination, rank: int) -> None:
        self._destination = destination
        self._parent = destination.folder.parent
        self._rank = rank
        self.is_on_duty = rank == destination.neighbours[0]
        self._drafts: dict[Path, Path] = {}  # By the file that each is to replace.
        self._undo: dict[Path, Path] = {}  # Copies of those files as they were.
        self._touched: list[Path] = []

    def survey(self) -> tuple[int, dict[str, str]]:
        """The last generation's serial number, and the tag of each published one."""
        if not self.is_on_duty:
            return 0, {}
        found = folder.generations(self._parent)
        published = {path.name: path.parent.name for path in found if folder.is_published(path)}
        return folder.serial_of(found[-1]) if found else 0, published

    def begin(self, generation: Path, lock: ExitStack) -> None:
        if self.is_on_duty:
            lock.enter_context(folder.writing(generation))

    def draft(self, generation: Path, encoded: dict[int, str]) -> None:
        """Write all that publishing and withdrawing need, so that neither needs free space."""
        if not self.is_on_duty:
            return
        parts = {rank: Contents.decode(text) for rank, text in encoded.items()}
        destination, whole = self._destination, join(parts.values())
        for rank in destination.neighbours:
            if lost := [name for name in parts[rank].files if not (generation / name).exists()]:
                raise CheckpointError(
                    f"Rank {rank} wrote {lost[0]}, but it is not in {generation}. Save to one "
                    "folder that all ranks share, or set checkpoint.use_node_local_storage."
                )
        manifest = Manifest(
            generation=generation.name,
            data_parallel_size=destination.data_parallel_size,
            model_parallel_size=destination.model_parallel_size,
            files=whole.files,
            records=list(whole.records.values()),
        ).encode()
        if len(destination.neighbours) < len(parts):  # A kill may leave only some disks published.
            _write(generation / MANIFEST, manifest)

        files = {destination.folder / MANIFEST: manifest}
        if not (script := destination.root / "zero_to_fp32.py").exists():
            files[script] = _EXPORT_SCRIPT
        if destination.save_latest:
            files[destination.root / folder.LATEST] = destination.tag.encode()
        for path, content in files.items():
            stem = f"{folder.DRAFTS}/{path.name}.rank{self._rank}"
            self._drafts[path] = _write(generation / f"{stem}.new", content)
            if path.exists():
                self._undo[path] = _write(generation / f"{stem}.old", path.read_bytes())
        if script in files:
            with suppress(OSError):  # Not every file system has modes.
                self._drafts[script].chmod(0o755)
        folder.sync_folder(generation)

    def publish(self) -> None:
        for path, draft in self._drafts.items():
            self._touched.append(path)
            folder.replace(draft, path)

    def withdraw(self) -> None:
        for path in reversed(self._touched):
            if path in self._undo:
                folder.replace(self._undo[path], path)
            else:
                path.unlink(missing_ok=True)
                folder.sync_folder(path.parent)

    def discard(self, generation: Path) -> None:
        if self.is_on_duty:
            folder.discard(generation)

    def clean(self, keep: set[str], keep_last: int | None = None) -> None:
        """Delete garbage and old tags. What cannot be deleted does not fail the save."""
        if not self.is_on_duty:
            return
        try:
            folder.sweep(self._parent, keep)
            if keep_last is not None:
                folder.prune(self._parent, keep_last, folder.find_tag(self._destination.root, None))
        except (OSError, CheckpointError) as error:
            logger.warning("Old files remain in %s: %s", self._parent, error)


def _write(path: Path, content: bytes) -> Path:
    with folder.durable_file(path) as file:
        file.write(content)
    return path
