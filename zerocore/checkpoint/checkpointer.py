"""Saving and loading a TrainState. All ranks call each method; `Engine` documents them."""

import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerocore.checkpoint import folder
from zerocore.checkpoint.background import SaveHandle
from zerocore.checkpoint.capture import capture
from zerocore.checkpoint.commit import Destination, commit
from zerocore.checkpoint.consolidate import consolidated_state_dict
from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.matching import Matching
from zerocore.checkpoint.model_folder import write_state_dict
from zerocore.checkpoint.progress import model_sizes, place_in_job, position_of
from zerocore.checkpoint.reader import Reader
from zerocore.checkpoint.restore import LoadOptions, Restoration
from zerocore.checkpoint.under_way import saving
from zerocore.checkpoint.writer import Slice
from zerocore.comm.control import Control
from zerocore.comm.world import Ranks
from zerocore.errors import CheckpointError, DiskError, RankMismatchError, UsageError
from zerocore.interrupts import interrupts
from zerocore.log import is_first_rank, logger, warn_once
from zerocore.train_state import TrainState
from zerocore.zero.rank_edits import check_same_edits


class Checkpointer:
    """It also keeps track of the save that is running in the background."""

    def __init__(self, run: TrainState) -> None:
        self._run, self._model = run, run.model
        self._running_save: SaveHandle | None = None
        self._background: Control | None = None
        self._last_update: dict[str, Any] | None = position_of(run)

    def note_update(self) -> None:
        """Remember where the run stands, for a save that interrupts the next window."""
        self._last_update = position_of(self._run)

    @saving()
    def save(
        self,
        save_dir: Folder,
        tag: Any,
        client_state: Mapping[str, Any] | None,
        save_latest: bool,
        exclude_frozen_parameters: bool,
        async_save: bool,
        keep_last: int | None,
    ) -> bool | SaveHandle:
        control = self._begin("save_checkpoint")
        last_update = self._last_update if control.max(interrupts.is_interrupted) else None
        control.run(self._check_whole)
        tag = f"global_step{self._run.global_steps}" if tag is None else str(tag)
        control.run(lambda: _check_save_arguments(save_dir, tag, client_state, keep_last))
        _check_agreement(
            control,
            tag=tag,
            async_save=async_save,
            exclude_frozen_parameters=exclude_frozen_parameters,
        )
        root = Path(save_dir).absolute()
        is_node_local = self._run.config.checkpoint.use_node_local_storage
        neighbours, folder_ranks = _share_folders(control, root, is_node_local)
        destination = Destination(
            root,
            tag,
            save_latest,
            keep_last,
            neighbours,
            folder_ranks,
            len(self._run.mesh.shard),
            *model_sizes(self._run.mesh),
        )

        model = self._model
        control.run(lambda: check_same_edits(model.order, model.buckets, control.call))
        self._quiesce(control, with_gradients=last_update is None)
        contents = dict(client_state or {}), exclude_frozen_parameters, last_update
        slices = capture(self._run, control, destination.neighbours, *contents)
        if not async_save:
            commit(control, destination, slices)
            return True
        live = control.run(lambda: list(slices))
        copies = control.run(lambda: _copies(live))
        if model.uses_disk and control.max(copies is None):
            del copies
            commit(control, destination, live)
            return SaveHandle.finished()
        assert copies is not None
        self._background = aside = self._background or control.for_background_threads()
        freed_as_written = (copies.pop() for _ in range(len(copies)))
        self._running_save = SaveHandle(lambda: commit(aside, destination, freed_as_written))
        return self._running_save

    def load(
        self, load_dir: Folder, tag: Any, options: LoadOptions, trust_pickles: bool
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        control = self._begin("load_checkpoint")
        tag = None if tag in (None, "") else str(tag)
        _check_agreement(
            control,
            tag=tag,
            load_optimizer_states=options.optimizer,
            load_module_only=not options.progress,
        )
        root = control.run(lambda: folder.to_read(load_dir))
        reader = self._open(control, root, tag, trust_pickles)
        if reader is None:
            return None, None
        with reader.keeping_files_open():
            return str(reader.path), self._restore(control, reader, options)

    @saving()
    def save_16bit_model(self, save_dir: Folder, save_filename: str, exclude_frozen: bool) -> bool:
        zero = self._run.config.zero_optimization
        if zero.stage == 3 and not zero.stage3_gather_16bit_weights_on_model_save:
            if is_first_rank():
                logger.warning(
                    "save_16bit_model wrote nothing. Set stage3_gather_16bit_weights_on_model_save "
                    "to true, or use save_checkpoint and `zerocore export`."
                )
            return False
        control = self._control("save_16bit_model")
        path = control.run(lambda: folder.to_write(save_dir) / save_filename)
        state = consolidated_state_dict(self._model, control.call, exclude_frozen)
        part, _ = place_in_job(self._run.mesh)
        path = path.with_name(f"mp_rank_{part:02}_{path.name}") if part else path
        control.run(lambda: None if state is None else write_state_dict(state, path))
        return True

    def full_state_dict(self, call: str, exclude_frozen: bool) -> dict[str, Any] | None:
        return consolidated_state_dict(self._model, self._control(call).call, exclude_frozen)

    def raise_save_errors(self) -> None:
        """Called by all ranks before each update, so that all raise at the same one."""
        if (save := self._running_save) is not None:
            reports = self._run.mesh.control("step").all_gather_object(
                (save.done(), save.was_awaited)
            )
            if any(done for done, _ in reports.values()):
                self._end_save({rank: awaited for rank, (_, awaited) in reports.items()})

    def close(self) -> None:
        """Called by `destroy`, which not all ranks need to call."""
        if self._running_save is not None:
            self._end_save({self._run.mesh.rank: self._running_save.was_awaited})
        self._background = None

    def _control(self, call: str) -> Control:
        if self._model.is_closed:
            raise UsageError(
                f"{call} needs the training state, but this engine was destroyed, or a later "
                "`initialize` took over its parameters. Call it before, or on the newer engine."
            )
        self._model.follow_changes(for_checkpoint=True)
        return self._run.mesh.control(call, CheckpointError)

    def _begin(self, call: str) -> Control:
        control = self._control(call)
        if self._running_save is not None:
            self._end_save(control.all_gather_object(self._running_save.was_awaited))
        return control

    def _check_whole(self) -> None:
        self._model.check_disk()
        if self._run.is_half_updated:
            raise CheckpointError(
                "An interrupt has cut an update short, so only some weights have it. Resume from "
                "the last checkpoint. Press Ctrl-C only once to have the update finish first."
            )

    def _quiesce(self, control: Control, with_gradients: bool = True) -> None:
        """Adopt edits, and wait for pending reduce-scatters. No peer reads until the call ends."""
        if with_gradients:
            self._model.reducer.visible.apply_edits()
        control.barrier()
        control.run(self._adopt_edits)
        control.run(self._model.reducer.complete_shards)

    def _adopt_edits(self) -> None:
        self._model.adopt_edits()
        if self._run.optimizer is not None:
            self._run.optimizer.adopt_state_edits()

    def _open(self, control: Control, root: Path, tag: str | None, trust: bool) -> Reader | None:
        """The checkpoint that the first rank sees, since the nodes' own disks may be behind."""
        is_first = place_in_job(self._run.mesh) == (0, 0)

        def choose() -> tuple[str, str] | None:
            if not is_first or (found := folder.find_tag(root, tag)) is None:
                return None
            return str(found.relative_to(root)), Reader(found).manifest.generation

        choice = next(filter(None, control.run_and_gather(choose).values()), None)
        if choice is None:
            if is_first:
                logger.warning("Nothing is loaded: %s does not exist.", root / folder.LATEST)
            return None
        return control.run(lambda: Reader(root / choice[0], choice[1], self._model.device, trust))

    def _restore(self, control: Control, reader: Reader, options: LoadOptions) -> dict[str, Any]:
        """Load what `reader` has, and return the client state."""
        if options.optimizer:  # A parameter that will be unfrozen again must not lose its state.
            frozen = control.run(lambda: Matching(reader, self._model).frozen_with_state())
            if any(self._model.order.all_gather_object(control.call, bool(frozen)).values()):
                self._model.rebuild("frozen parameters have state", False, has_state=frozen)
        self._quiesce(control)
        restoration = control.run(lambda: Restoration(self._run, reader, options))
        if (custom_load_fn := options.custom_load_fn) is not None:
            state = control.run(restoration.module_state_dict)
            control.run(lambda: custom_load_fn(src=state, dst=self._model.module))
            self._quiesce(control)
        try:
            control.run(restoration.apply)
        except CheckpointError as error:
            raise CheckpointError(f"{error}\nThe engine is partly loaded. Load again.") from error
        self._model.note_update(each for b in self._model.buckets for each in b.fragments)
        self._model.all_gather_params(control.call)
        self._run.is_half_updated &= not options.optimizer
        is_in_window = self._run.accumulation.position or self._model.reducer.has_run
        self._last_update = None if is_in_window else position_of(self._run)
        return restoration.client_state

    def _end_save(self, awaited: dict[int, bool]) -> None:
        """Wait for the background save. Its failure is raised, unless all ranks have seen it."""
        save, self._running_save = self._running_save, None
        if save is not None and not all(awaited.values()):
            save.wait()


def _share_folders(control: Control, root: Path, is_node_local: bool) -> tuple[Ranks, Ranks]:
    """The ranks that write what they all hold only once, and those that write to `root`."""
    places = control.run_and_gather(
        lambda: (socket.gethostname(), str(root)) if is_node_local else str(root.resolve())
    )
    here = tuple(rank for rank, place in places.items() if place == places[control.rank])
    if not is_node_local and len(here) < len(places) and is_first_rank():
        warn_once("The ranks save to different folders. Copy all of them into one before a load.")
    return here if is_node_local else tuple(places), here


def _copies(slices: list[Slice]) -> list[Slice] | None:
    """In reverse. None if those on the disk have no room there."""
    try:
        return [each.copied() for each in reversed(slices)]
    except DiskError as error:
        logger.warning("This save is not in the background. %s", error)
        return None


def _check_save_arguments(save_dir: Folder, tag: str, client_state: Any, keep_last: Any) -> None:
    root = folder.to_write(save_dir)
    if folder.tag_folder(root, tag) == root / folder.LATEST:
        raise CheckpointError(f"The tag {tag!r} is the name of a file in {root}. Use another.")
    if not isinstance(client_state, Mapping | None):
        raise CheckpointError(f"client_state is a {type(client_state).__name__}. Pass a dict.")
    if keep_last is not None and not (isinstance(keep_last, int) and keep_last >= 1):
        raise CheckpointError(f"keep_last is {keep_last!r}. Pass 1 or more, or None to keep all.")


def _check_agreement(control: Control, **arguments: Any) -> None:
    (first, expected), *others = control.all_gather_object(arguments).items()
    for rank, given in others:
        for name in arguments:
            if given[name] != expected[name]:
                raise RankMismatchError(
                    f"{control.call} got {name}={expected[name]!r} on rank {first}, but "
                    f"{given[name]!r} on rank {rank}. Pass the same on all ranks."
                )
