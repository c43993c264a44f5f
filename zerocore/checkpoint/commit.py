"""The order of a save, which leaves the old checkpoint or the new one whenever it stops.

Every rank writes its own files. One rank for each folder, its *keeper*, does everything else; see
Note [Generations]. No keeper publishes until all files and drafts are in all folders, and none
deletes until all have published. Only the keepers learn what the ranks wrote.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from zerocore.checkpoint import cleanup, files, folder
from zerocore.checkpoint.manifest import MANIFEST, Manifest
from zerocore.checkpoint.under_way import saving
from zerocore.checkpoint.writer import Contents, Slice, join, write_slices
from zerocore.comm.control import Control
from zerocore.errors import CheckpointError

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
    neighbours: tuple[int, ...] = (0,)  # The ranks that write what they all hold only once.
    folder_ranks: tuple[int, ...] = (0,)  # Those of them that write to this rank's `root`.
    data_parallel_size: int = 1
    model_parallel_size: int = 1
    tensor_parallel_size: int = 1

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
    published = {label for found in surveys for label in found}

    control.run(lambda: keeper.clean(published))
    with ExitStack() as claims:
        try:
            control.run(lambda: keeper.begin(generation, claims))
            own = control.run(lambda: write_slices(generation, control.rank, slices).encode())
            parts = control.gather(own, keeper.is_on_duty)
            control.run(lambda: keeper.draft(generation, parts, claims))
            control.run(keeper.publish)
        except CheckpointError:
            with suppress(CheckpointError):  # Then the new generation may be in use, and stays.
                control.run(keeper.withdraw)
                claims.close()
                control.run(lambda: keeper.clean(published))
            raise
    others = {label for label in published if not label.startswith(f"{destination.folder.name}/")}
    control.run(lambda: keeper.clean(others, destination.keep_last))


class _Keeper:
    """The steps that one rank runs for its folder. On the other ranks they do nothing."""

    def __init__(self, destination: Destination, rank: int) -> None:
        self._destination = destination
        self._parent = destination.folder.parent
        self._rank = rank
        self.is_on_duty = rank == destination.folder_ranks[0]
        self._drafts: dict[Path, Path] = {}  # By the file that each is to replace.
        self._undo: dict[Path, Path] = {}  # Copies of those files as they were.
        self._touched: list[Path] = []

    def survey(self) -> tuple[int, list[str]]:
        """The last generation's serial number, and the label of each published one."""
        if not self.is_on_duty:
            return 0, []
        found = folder.generations(self._parent)
        published = [folder.label(path) for path in found if folder.is_published(path)]
        return folder.serial_of(found[-1]) if found else 0, published

    def begin(self, generation: Path, claims: ExitStack) -> None:
        if self.is_on_duty:
            claims.enter_context(cleanup.claimed(generation))
            files.make_folder(generation / folder.DRAFTS)

    def draft(self, generation: Path, encoded: dict[int, str], claims: ExitStack) -> None:
        """Write all that publishing and withdrawing need, so that neither needs free space."""
        if not self.is_on_duty:
            return
        parts = {rank: Contents.decode(text) for rank, text in encoded.items()}
        destination, whole = self._destination, join(parts.values())
        for rank in destination.folder_ranks:
            if lost := [name for name in parts[rank].files if not (generation / name).exists()]:
                raise CheckpointError(
                    f"Rank {rank} wrote {lost[0]}, but it is not in {generation}. Save to one "
                    "folder that all ranks share, or set checkpoint.use_node_local_storage."
                )
        manifest = Manifest(
            generation=generation.name,
            data_parallel_size=destination.data_parallel_size,
            model_parallel_size=destination.model_parallel_size,
            tensor_parallel_size=destination.tensor_parallel_size,
            files=whole.files,
            records=list(whole.records.values()),
        ).encode()
        if len(destination.neighbours) < len(parts):  # A kill may leave only some disks published.
            files.write(generation / MANIFEST, manifest)
        for old in folder.generations_of(destination.folder):
            if old != generation and folder.is_published(old):
                claims.enter_context(cleanup.claimed(old))
        self._write_drafts(generation, manifest)
        files.sync_folder(generation)

    def publish(self) -> None:
        for path, draft in self._drafts.items():
            self._touched.append(path)
            files.publish(draft, path)

    def withdraw(self) -> None:
        for path in reversed(self._touched):
            if path in self._undo:
                files.publish(self._undo[path], path)
            else:
                files.unpublish(path)

    def clean(self, keep: set[str], keep_last: int | None = None) -> None:
        """Delete garbage and old tags, but for the generations that other folders publish."""
        if self.is_on_duty:
            tag, root = self._destination.folder, self._destination.root
            pruned = set() if keep_last is None else cleanup.prune(tag, keep_last, root)
            cleanup.sweep(tag, keep - pruned)

    def _write_drafts(self, generation: Path, manifest: bytes) -> None:
        destination = self._destination
        contents = {destination.folder / MANIFEST: manifest}
        script = destination.root / "zero_to_fp32.py"
        if not script.exists() or files.is_unfinished(script):
            contents[script] = _EXPORT_SCRIPT
        if destination.save_latest:
            contents[destination.root / folder.LATEST] = destination.tag.encode()
        for path, content in contents.items():
            stem = f"{folder.DRAFTS}/{path.name}.rank{self._rank}"
            self._drafts[path] = files.write(generation / f"{stem}.new", content)
            if (old := files.read(path)) is not None:
                self._undo[path] = files.write(generation / f"{stem}.old", old)
        if script in contents:
            with suppress(OSError):  # Not every file system has modes.
                self._drafts[script].chmod(0o755)
