"""A load on one rank: first check everything that it will read, then change the engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from zerocore.checkpoint.capture import STATE_PREFIX, frozen_elements
from zerocore.checkpoint.manifest import Record
from zerocore.checkpoint.matching import Matching
from zerocore.checkpoint.progress import (
    COUNTERS,
    Progress,
    optimizer_kind,
    restore_progress,
    restore_random_state,
    window_terms,
)
from zerocore.checkpoint.reader import Reader
from zerocore.checkpoint.tensors import DTYPES
from zerocore.errors import CheckpointError
from zerocore.log import is_first_rank, logger
from zerocore.train_state import TrainState
from zerocore.zero.optimizer import PENDING_MASTER, WINDOW_SUM, FragmentState
from zerocore.zero.params import Fragment

# The settings of a parameter group that belong to its scheduler, where there is one.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr")


@dataclass(frozen=True)
class LoadOptions:
    """What to load beside the weights."""

    strict: bool
    optimizer: bool
    scheduler: bool
    progress: bool
    custom_load_fn: Callable[..., Any] | None


class Restoration:
    """Making one checks the checkpoint and touches nothing. `apply` then loads it."""

    def __init__(self, run: TrainState, reader: Reader, options: LoadOptions) -> None:
        self._run, self._reader, self._options = run, reader, options
        self._found = found = Matching(reader, run.model)
        if options.custom_load_fn is None:
            found.match_model(options.strict)
        else:
            found.match_alike()
        self._buffers = {name: reader.read_value(record) for name, record in found.buffers.items()}
        self._progress = Progress(**self._object("progress"))
        self._random = self._object("random") if options.progress and found.is_same_size else None
        self._scheduler = self._checked_scheduler()
        self._optimizer = self._checked_optimizer()
        self._settings = self._group_settings()
        self._keeps_window = self._can_keep_window()
        counters = {name: getattr(self._progress, name) for name in COUNTERS}
        self.client_state = {**counters, **(self._object("client_state") or {})}

        self._shared = {
            fragment.info: reader.read_object(record, "shared")
            for fragment in run.model.fragments()
            if (record := found.parameters.get(fragment.info))
            and "shared" in record.arrays
            and self._state_range(fragment) is not None
        }
        for record, array, elements in self._ranges():
            reader.verify(record, array, elements)

    def module_state_dict(self) -> dict[str, Any]:
        """The whole saved model, in the dtypes that it had, for `custom_load_fn`."""
        state = {}
        for record in self._found.records:
            if record.kind in ("parameter", "buffer") and record.in_model:
                value = self._reader.read_value(record)
                value = value if record.dtype is None else value.to(DTYPES[record.dtype])
                state.update(dict.fromkeys((record.name, *record.aliases), value))
        return state

    def apply(self) -> None:
        """Change this rank's state. No peer may be reading weights. An all-gather follows."""
        run = self._run
        run.model.reducer.clear()
        if (optimizer := run.optimizer) is not None:
            optimizer.discard_pending()
            optimizer.load_shared_state(self._optimizer["shared"] if self._optimizer else {})
            for fragment in run.model.fragments():
                optimizer.restore(
                    fragment, self._fragment_state(fragment, optimizer.snapshot(fragment))
                )
                fragment.is_restored = self._had_state(fragment)
                if self._keeps_window:
                    self._restore_gradients(fragment)
            for index, settings in self._settings.items():
                optimizer.source.param_groups[index].update(settings)
            optimizer.show_state()
        if self._options.custom_load_fn is None:
            self._restore_frozen()
        if self._buffers:
            run.model.module.load_state_dict(self._buffers, strict=False)
        if self._scheduler is not None:
            run.lr_scheduler.load_state_dict(self._scheduler["state"])
        if self._options.progress:
            restore_progress(run, self._progress, self._keeps_window)
        else:
            run.accumulation.resume(run.accumulation.micro_steps, position=0)
        if self._random is not None:
            restore_random_state(self._random)
        run.model.check_disk()

    def _object(self, name: str) -> Any:
        record = self._found.find("object", name)
        return record and self._reader.read_object(record)

    def _checked_scheduler(self) -> dict[str, Any] | None:
        scheduler = self._run.lr_scheduler
        if not self._options.scheduler or not hasattr(scheduler, "load_state_dict"):
            return None
        return self._checked("scheduler", type(scheduler).__name__, "load_lr_scheduler_states")

    def _checked_optimizer(self) -> dict[str, Any] | None:
        optimizer = self._run.optimizer
        if not self._options.optimizer or optimizer is None:
            return None
        kind = optimizer_kind(optimizer.source)
        return self._checked("optimizer", kind, "load_optimizer_states")

    def _checked(self, name: str, kind: str, option: str) -> dict[str, Any] | None:
        saved, where = self._object(name), self._reader.path.parent
        if saved is None:
            _warn(f"{where} has no {name} state, so none is loaded.")
        elif saved["kind"] not in (None, kind):
            raise CheckpointError(
                f"The {name} was {saved['kind']} in {where}, and is now {kind}. Use the same "
                f"one, or pass {option}=False."
            )
        return saved

    def _group_settings(self) -> dict[int, dict[str, Any]]:
        """The settings to give each parameter group. Its rates go with its scheduler."""
        optimizer = self._run.optimizer
        saved = self._optimizer or (self._scheduler and self._object("optimizer"))
        if optimizer is None or not saved:
            return {}
        groups = optimizer.source.param_groups
        if self._optimizer:
            sources = self._found.match_groups(groups, saved["groups"])
        else:
            sources = {i: i for i in range(len(groups)) if len(groups) == len(saved["groups"])}
        takes_rates = self._scheduler is not None or self._run.lr_scheduler is None
        return {
            index: {
                key: value
                for key, value in saved["groups"][source].items()
                if (takes_rates if key in _SCHEDULED else self._optimizer)
            }
            for index, source in sources.items()
        }

    def _can_keep_window(self) -> bool:
        if self._optimizer is None:
            return False
        progress, scaler = self._progress, self._run.loss_scaler
        resumed = progress.loss_scaler if scaler.dynamic else None
        scale = resumed["scale"] if resumed else scaler.scale
        fits = progress.window_terms == window_terms(self._run, scale)
        if progress.has_gradients and not fits:
            _warn(
                f"{self._reader.path.parent} was saved in the middle of an accumulation window, "
                "with another number of ranks, window length or loss scale. The window's "
                "gradients are dropped, and a new window begins."
            )
        return fits

    def _ranges(self) -> Iterator[tuple[Record, str, slice]]:
        """All that `apply` reads."""
        parameters = self._found.parameters
        for fragment in self._run.model.fragments():
            if record := parameters.get(fragment.info):
                here = self._state_range(fragment)
                for array in record.arrays if self._optimizer else ["value"]:
                    elements = here if array.startswith(STATE_PREFIX) else fragment.elements
                    if array != "shared" and elements is not None:
                        yield record, array, elements
            if self._keeps_window and (held := self._held_gradient(fragment)):
                yield held, "value", slice(None)
        for info, elements, _, _ in frozen_elements(self._run.model):
            if record := parameters.get(info):
                yield record, "value", elements

    def _state_range(self, fragment: Fragment) -> slice | None:
        """The elements whose optimizer state this rank reads, if it reads any."""
        optimizer = self._run.optimizer
        return optimizer.state_range(fragment) if optimizer and self._optimizer else None

    def _fragment_state(self, fragment: Fragment, old: FragmentState) -> FragmentState:
        """The state to restore. It is read into the old one's tensors, or a split master's copy."""
        reader, record, master = self._reader, self._found.parameters.get(fragment.info), old.master
        if record is None:
            return FragmentState(master, {}, {})
        elements = self._elements(fragment, record, old.elements, master)
        if self._options.custom_load_fn is None:
            for array in ("value", "master") if self._optimizer else ("value",):
                if array in record.arrays:
                    reader.read_into(master, record, array, fragment.elements)
        else:  # Its weights stand. Where they are the saved ones, the master regains its precision.
            for key in (PENDING_MASTER, WINDOW_SUM):  # The saved weights have both.
                elements.pop(key, None)
            saved, dtype = reader.read(record, "value", fragment.elements), fragment.info.flat_dtype
            saved = saved.to(master)
            master = torch.where(saved.to(dtype) == master.to(dtype), saved, master)
        return FragmentState(master, elements, self._shared.get(fragment.info, {}))

    def _elements(
        self, fragment: Fragment, record: Record, old: dict[str, torch.Tensor], master: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        elements, here = {}, self._state_range(fragment)
        for array in record.arrays:
            if array.startswith(STATE_PREFIX) and here is not None:
                key, dtype = array.removeprefix(STATE_PREFIX), self._reader.dtype(record, array)
                if dtype == self._reader.dtype(record):  # Then it follows the master's precision.
                    dtype = master.dtype
                flat = old.get(key)
                if flat is None or flat.dtype != dtype:
                    flat = master.new_empty(here.stop - here.start, dtype=dtype)
                self._reader.read_into(flat, record, array, here)
                elements[key] = flat
        return elements

    def _had_state(self, fragment: Fragment) -> bool:
        record = self._found.parameters.get(fragment.info)
        return bool(self._optimizer and record and record.has_state)

    def _held_gradient(self, fragment: Fragment) -> Record | None:
        record = self._found.parameters.get(fragment.info)
        return record and self._found.find("held_gradient", record.name)

    def _restore_gradients(self, fragment: Fragment) -> None:
        record = self._found.parameters.get(fragment.info)
        if record and "gradient" in record.arrays:
            fragment.bucket.grad_shard.mark_used(fragment.index)
            self._reader.read_into(fragment.grad, record, "gradient", fragment.elements)
        if held := self._held_gradient(fragment):
            fragment.bucket.local_grads.restore(fragment.index, self._reader.read(held))

    def _restore_frozen(self) -> None:
        for info, elements, flat, _ in frozen_elements(self._run.model):
            if record := self._found.parameters.get(info):
                self._reader.read_into(flat, record, "value", elements)
                parameter = info.parameter
                if parameter.layout != torch.strided:
                    parameter.data = info.unflatten(flat).to_sparse(layout=parameter.layout)
                elif not parameter.is_contiguous():  # Then `flat` may be a copy.
                    parameter.detach().copy_(info.unflatten(flat))


def _warn(message: str) -> None:
    if is_first_rank():
        logger.warning(message)
