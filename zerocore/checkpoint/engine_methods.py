"""The engine's checkpoint methods. All ranks call each of them."""

import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zerocore.checkpoint import folder
from zerocore.checkpoint.background import SaveHandle, SideChannel
from zerocore.checkpoint.capture import capture
from zerocore.checkpoint.commit import Destination, commit
from zerocore.checkpoint.consolidate import consolidated_state_dict
from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.reader import Reader
from zerocore.checkpoint.restore import LoadOptions, Restoration
from zerocore.checkpoint.team import Team
from zerocore.checkpoint.training_state import TrainingState, place_in_job
from zerocore.errors import CheckpointError, RankMismatchError, UsageError
from zerocore.log import is_first_rank, logger


class CheckpointMethods(TrainingState):
    """The part of `Engine` that saves and loads."""

    _running_save: SaveHandle | None = None
    _side_channel: SideChannel | None = None

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        async_save: bool = False,
        keep_last: int | None = None,
    ) -> bool | SaveHandle:
        """Save all training state under `save_dir`/`tag`, by default `global_step<N>`.

        Returns True once the checkpoint is published. With `async_save` it returns a handle, as
        soon as the state is copied. `keep_last` then deletes all but that many of the last tags.
        """
        team = self._begin("save_checkpoint")
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        team.run(lambda: _check_save_arguments(save_dir, tag, client_state, keep_last))
        _check_agreement(
            team,
            tag=tag,
            async_save=async_save,
            exclude_frozen_parameters=exclude_frozen_parameters,
        )
        root = Path(save_dir).absolute()
        is_node_local = self.settings.checkpoint.use_node_local_storage
        disks = team.share(lambda: (socket.gethostname(), root) if is_node_local else None)
        destination = Destination(
            root,
            tag,
            save_latest,
            keep_last,
            neighbours=tuple(rank for rank, disk in disks.items() if disk == disks[team.rank]),
            data_parallel_size=len(self.topology.data_parallel.ranks),
            model_parallel_size=len(self.topology.model_parallel.ranks),
        )

        self._settle(team)
        client_state = dict(client_state or {})
        slices = capture(
            self, team, destination.neighbours, client_state, exclude_frozen_parameters
        )
        if not async_save:
            commit(team, destination, slices)
            return True
        copies = team.run(lambda: [each.copied() for each in reversed(list(slices))])
        self._side_channel = self._side_channel or SideChannel(team)
        aside = replace(team, gather=self._side_channel.gather)
        freed_as_written = (copies.pop() for _ in range(len(copies)))
        self._running_save = SaveHandle(lambda: commit(aside, destination, freed_as_written))
        return self._running_save

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        *,
        trust_pickles: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Load `tag`, by default the latest, whatever shape of job saved it.

        Returns the manifest's path and the `client_state`, or (None, None) if there is no
        `latest`. `trust_pickles` lets objects in the checkpoint run code as they are rebuilt.
        """
        team = self._begin("load_checkpoint")
        tag = None if tag in (None, "") else str(tag)
        options = LoadOptions(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            progress=not load_module_only,
            custom_load_fn=custom_load_fn,
        )
        _check_agreement(
            team,
            tag=tag,
            load_optimizer_states=options.optimizer,
            load_module_only=load_module_only,
        )
        reader = self._open(team, Path(load_dir), tag, trust_pickles)
        if reader is None:
            return None, None

        self._settle(team)
        restoration = team.run(lambda: Restoration(self, reader, options))
        if custom_load_fn is not None:
            state = team.run(restoration.module_state_dict)
            team.run(lambda: custom_load_fn(src=state, dst=self.module))
            self._settle(team)
        try:
            team.run(restoration.apply)
        except CheckpointError as error:
            raise CheckpointError(f"{error}\nThe engine is partly loaded. Load again.") from error
        self.sharded.refresh_weights(team.call)
        return str(reader.path), restoration.client_state

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the module's `state_dict` with `torch.save`. Returns whether it was written."""
        zero = self.settings.zero_optimization
        if zero.stage == 3 and not zero.stage3_gather_16bit_weights_on_model_save:
            if is_first_rank():
                logger.warning(
                    "save_16bit_model wrote nothing. Set stage3_gather_16bit_weights_on_model_save "
                    "to true, or use save_checkpoint and `zerocore export`."
                )
            return False
        team = self._team("save_16bit_model")
        state = consolidated_state_dict(self, team.call, exclude_frozen_parameters)
        part, _ = place_in_job(self.topology)

        def write() -> None:
            if state is not None:
                path = Path(save_dir, save_filename)
                path = path.with_name(f"mp_rank_{part:02}_{path.name}") if part else path
                folder.make_folder(path.parent)
                with folder.replaced_file(path) as file:
                    torch.save(state, file)

        team.run(write)
        return True

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """The whole `state_dict` on the first rank, and None elsewhere. accelerate calls this."""
        call = self._team("_zero3_consolidated_16bit_state_dict").call
        return consolidated_state_dict(self, call, exclude_frozen_parameters)

    def _team(self, call: str) -> Team:
        if self.sharded.is_closed:
            raise UsageError(
                f"{call} needs the training state, but this engine was destroyed, or a later "
                "`initialize` took over its parameters. Call it before, or on the newer engine."
            )
        self.sharded.check_on_device(f"{call}()")
        return Team(call, self.topology.rank, self.topology.gather_everywhere)

    def _begin(self, call: str) -> Team:
        team = self._team(call)
        if self._running_save is not None:
            self._end_save(team.gather(call, self._running_save.was_awaited))
        return team

    def _settle(self, team: Team) -> None:
        """Make this rank's shards say all that is known. Peers read none until the call ends."""
        team.gather(team.call, None)
        team.run(self.sharded.settle)
        team.run(self.sharded.reducer.settle_shards)

    def _open(self, team: Team, root: Path, tag: str | None, trust: bool) -> Reader | None:
        """The checkpoint that the first rank sees, since the nodes' own disks may be behind."""
        is_first = place_in_job(self.topology) == (0, 0)

        def choose() -> tuple[Path, str] | None:
            if not is_first or (found := folder.find_tag(root, tag)) is None:
                return None
            return found.relative_to(root), Reader(found).manifest.generation

        choice = next(filter(None, team.share(choose).values()), None)
        if choice is None:
            if is_first:
                logger.warning("Nothing is loaded: %s does not exist.", root / folder.LATEST)
            return None
        return team.run(lambda: Reader(root / choice[0], choice[1], self.sharded.device, trust))

    def _raise_save_errors(self) -> None:
        """Called by all ranks before each update, so that all raise at the same one."""
        if (save := self._running_save) is not None:
            reports = self.topology.gather_everywhere("step", (save.done(), save.was_awaited))
            if any(done for done, _ in reports.values()):
                self._end_save({rank: awaited for rank, (_, awaited) in reports.items()})

    def _finish_saves(self) -> None:
        """Called by `destroy`, which not all ranks need to call."""
        if self._running_save is not None:
            self._end_save({self.topology.rank: self._running_save.was_awaited})
        self._side_channel = None

    def _end_save(self, awaited: dict[int, bool]) -> None:
        """Wait for the background save. Its failure is raised, unless all ranks have seen it."""
        save, self._running_save = self._running_save, None
        if save is not None and not all(awaited.values()):
            save.wait()


def _check_save_arguments(save_dir: Folder, tag: str, client_state: Any, keep_last: Any) -> None:
    root = Path(save_dir)
    if folder.tag_folder(root, tag) == root / folder.LATEST:
        raise CheckpointError(f"The tag {tag!r} is the name of a file in {root}. Use another.")
    if not isinstance(client_state, Mapping | None):
        raise CheckpointError(f"client_state is a {type(client_state).__name__}. Pass a dict.")
    if keep_last is not None and not (isinstance(keep_last, int) and keep_last >= 1):
        raise CheckpointError(f"keep_last is {keep_last!r}. Pass 1 or more, or None to keep all.")


def _check_agreement(team: Team, **arguments: Any) -> None:
    (first, expected), *others = team.gather(team.call, arguments).items()
    for rank, given in others:
        for name in arguments:
            if given[name] != expected[name]:
                raise RankMismatchError(
                    f"{team.call} got {name}={expected[name]!r} on rank {first}, but "
                    f"{given[name]!r} on rank {rank}. Pass the same on all ranks."
                )
