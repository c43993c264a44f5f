"""A bucket's weights: the range that this rank keeps, and the whole while it is needed.

Note [Releasing]
----------------
Each gather fills a new buffer, and releasing only drops our references to it. A view that has
escaped, such as a slice that a block returned, keeps the old buffer alive. So releasing too early
can cost memory or another gather, but can never leave a tensor pointing at freed memory.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Group, Transfer
from zerocore.errors import UnsupportedError
from zerocore.phases import phase
from zerocore.zero import released
from zerocore.zero.host_copies import host_copies
from zerocore.zero.layout import overlap
from zerocore.zero.plan import BucketPlan
from zerocore.zero.registry import Entry

_SLOT = "_zerocore_slot"
_DS_ATTRIBUTES = ("ds_id", "ds_name", "ds_numel", "ds_shape", "ds_status", "ds_tensor")
_ds_ids = itertools.count()


class Weights:
    """Weights that every rank keeps whole. The parameters are views of `kept`."""

    def __init__(
        self,
        plan: BucketPlan,
        groups: Mapping[tuple[int, ...], Group],
        coordinator: Coordinator,
        key: tuple[int, int, int],
        position: int,
    ) -> None:
        self.plan = plan
        self.entries = plan.entries
        self.sharers = groups[plan.sharding.ranks]
        self.group = groups[plan.sharding.gather_ranks(coordinator.rank)]
        self.coordinator = coordinator
        self.key = key  # Engine, placement, count: the same on all ranks that share the bucket.
        self.position = position  # Its place in the model's order.
        self.kept_range = plan.sharding.kept(plan.numel, coordinator.rank)
        self.is_on_host = plan.offload.weights
        if self.is_on_host:
            self.group = self.group.through_backend()
            numel, pinned = len(self.kept_range), plan.offload.pin_weights
            self.kept = get_accelerator().empty_host(numel, plan.dtype, pinned).zero_()
        else:
            self.kept = self.group.empty(len(self.kept_range), plan.dtype).zero_()
        self._views: list[torch.Tensor] = []
        self._writes = 0

    def adopt_parameters(self) -> None:
        """Point the parameters at this bucket, once `kept` holds their values."""
        self._views.clear()
        storage, width = self.kept.untyped_storage(), self.plan.dtype.itemsize
        for entry, span in zip(self.entries, self.plan.spans, strict=True):
            # A storage object of its own, so that saving one parameter does not save the bucket.
            own = storage[span.start * width : span.stop * width]
            self._views.append(entry.unflatten(self.kept.new_empty(0).set_(own)))
            released.restore(entry.parameter, self._views[-1])

    def relocate(self, kept: torch.Tensor, to_host: bool) -> None:
        """Move to a copy of `kept`. The peers must then be told its location."""
        if self.group.reads_peers_directly and not to_host:
            kept = self.group.empty(kept.numel(), kept.dtype).copy_(kept)
        self.kept, self.is_on_host = kept, to_host
        self.adopt_parameters()
        if slot_of(self.entries[0].parameter):
            self.publish_for_other_libraries()

    def edit_count(self) -> int:
        """A number that grows with each in-place change to the weights, but for `.data`'s."""
        with released.as_plain_tensors():
            return self._writes + sum(entry.parameter._version for entry in self.entries)

    def read(self, index: int) -> torch.Tensor:
        """One parameter's current value, for reading only."""
        return self.entries[index].parameter.detach()

    def write(self, index: int, value: torch.Tensor) -> None:
        """Set one parameter from its full value; each rank takes the part that it keeps."""
        if self.is_on_host:
            host_copies().finish_uploads()
        self._writes += 1
        in_kept, in_value = overlap(self.kept_range, self.plan.spans[index])
        self.kept[in_kept] = self.entries[index].flatten(value.detach())[in_value]

    def settle(self) -> None:
        """Bring `kept` up to date with what the script did to the parameters."""
        for entry, view in zip(self.entries, self._views, strict=True):
            if entry.parameter.data_ptr() != view.data_ptr():
                view.copy_(checked_value(entry))
                entry.parameter.data = view

    @contextmanager
    def fence(self, call: str) -> Iterator[None]:
        """A block that all ranks of the bucket enter together, and in which none reads another."""
        self.meet(call)
        yield
        self.meet(call)

    def meet(self, call: str) -> None:
        """Wait for the ranks that share the bucket."""
        if self.entries[0].is_local:  # The other ranks may have no such call to make.
            self.sharers.barrier()
        else:
            self.coordinator.meet(call)

    def publish_for_other_libraries(self) -> None:
        """Set the `ds_` attributes, by which other libraries know a stage 3 parameter."""
        for index, (entry, span) in enumerate(zip(self.entries, self.plan.spans, strict=True)):
            attributes = vars(entry.parameter)
            attributes.setdefault("ds_id", next(_ds_ids))
            attributes.update(
                ds_name=entry.name,
                ds_numel=entry.shape.numel(),
                ds_shape=entry.shape,
                ds_status=released.ZeroParamStatus.AVAILABLE,
                ds_tensor=self.kept[overlap(self.kept_range, span)[0]],
            )
            attributes[_SLOT] = Slot(self, index)


class ShardedWeights(Weights):
    """Weights whose parameters are empty between uses; see Note [Releasing].

    `prefetch` starts a gather, `bind` completes it and fills the parameters, and `release` empties
    them. A *pinned* parameter has storage of its own, and both leave it alone.
    """

    def __init__(
        self,
        plan: BucketPlan,
        groups: Mapping[tuple[int, ...], Group],
        coordinator: Coordinator,
        key: tuple[int, int, int],
        position: int,
    ) -> None:
        super().__init__(plan, groups, coordinator, key, position)
        self.whole: torch.Tensor | None = None  # Set while the parameters are bound to it.
        self.locations: Mapping[int, Any] = {}
        self.pins: Counter[int] = Counter()
        self._incoming: Transfer | None = None
        self._versions: list[int] = []
        self._mapped: torch.Tensor | None = None  # A whole that follows the shards.
        self._placeholders = [self.group.empty(0, entry.dtype) for entry in self.entries]
        coordinator.offer(("gather", key), self._run_gather)

    @property
    def is_all_pinned(self) -> bool:
        """Whether every parameter has its elements without a gather."""
        return len(self.pins) == len(self.entries)

    @property
    def needs_no_peers(self) -> bool:
        """Whether this rank can gather by itself."""
        return self.group.size == 1 or (self.group.reads_peers_directly and not self.is_on_host)

    def adopt_parameters(self) -> None:
        self._mapped = None
        self._empty_parameters()

    def stop_reading_peers(self) -> None:
        """Gather through the backend from now on, so that a peer may drop its shard at any time."""
        self.group, self._mapped = self.group.through_backend(), None

    def prefetch(self, backward: bool) -> None:
        """Start gathering, unless the weights are here or on their way."""
        if self.whole is not None or self._incoming is not None:
            return
        if self.needs_no_peers:
            self._incoming = self._start_gather()
        else:
            position = -2 * self.position - 1 if backward else self.position
            self.coordinator.request(("gather", self.key), backward, position)

    def bind(self, backward: bool) -> None:
        """Give the parameters their elements."""
        self._check_dtypes()
        self.whole = self._fetch(backward)
        with torch.inference_mode(False):
            for index, entry in self._unpinned():
                released.restore(entry.parameter, self._view(self.whole, index), watch=True)
        self._versions = self._current_versions()

    def release(self) -> None:
        """Empty the parameters. Edited ones stay until `settle`, when no peer is reading."""
        if self._incoming is not None:
            self._incoming.finish()
            self._incoming = None
        if self.whole is not None and not self._edited():
            self._empty_parameters()

    def read(self, index: int) -> torch.Tensor:
        if not released.is_released(self.entries[index].parameter):
            return super().read(index)
        return self._view(self._fetch(backward=False), index)

    def write(self, index: int, value: torch.Tensor) -> None:
        super().write(index, value)
        parameter = self.entries[index].parameter
        if not released.is_released(parameter):
            parameter.detach().copy_(value.detach())

    def settle(self) -> None:
        self._check_dtypes()
        self.release()
        if self.is_on_host:
            host_copies().finish_uploads()
        if self.whole is not None:
            for index in self._edited():
                super().write(index, checked_value(self.entries[index]))
            self._mapped = None  # Its edited pages no longer follow the shards.
            self._empty_parameters()

    def pin(self, indices: list[int]) -> None:
        """Give some parameters a private copy of their value, until as many calls to `unpin`."""
        whole = None
        for index in indices:
            parameter = self.entries[index].parameter
            if not self.pins[index]:
                if whole is None:
                    whole = self._fetch(backward=False) if self.whole is None else self.whole
                value = self._view(whole, index).to(parameter.dtype, copy=True)
                released.restore(parameter, value)
            self.pins[index] += 1

    def unpin(self, index: int) -> None:
        """Undo one `pin`. Edits that were not passed to `write` are dropped."""
        self.pins[index] -= 1
        if self.pins[index]:
            return
        del self.pins[index]
        parameter = self.entries[index].parameter
        if self.whole is None:
            released.release(parameter, parameter.new_empty(0))
        else:
            released.restore(parameter, self._view(self.whole, index), watch=True)

    def buffers(self) -> list[torch.Tensor]:
        """The whole weights that are here or on their way, for a memory report."""
        incoming = self._incoming.outputs if self._incoming else ()
        return [tensor for tensor in (self.whole, *incoming) if tensor is not None]

    def _current_versions(self) -> list[int]:
        with released.as_plain_tensors():
            return [entry.parameter._version for entry in self.entries]

    def _check_dtypes(self) -> None:
        """`Module.to` casts a released parameter without touching its shards."""
        with released.as_plain_tensors():
            for entry in self.entries:
                if entry.parameter.dtype != entry.dtype:
                    raise _changed(entry, entry.parameter.dtype, entry.shape)

    def _fetch(self, backward: bool) -> torch.Tensor:
        with phase("communication"):
            self.prefetch(backward)
            assert self._incoming is not None
            (whole,), self._incoming = self._incoming.finish(), None
        return whole

    def _run_gather(self, askers: Mapping[int, Any]) -> None:
        if self.coordinator.rank in askers:
            self._incoming = self._start_gather()
        elif any(rank in askers for rank in self.group.ranks):
            self._start_gather().finish()

    def _start_gather(self) -> Transfer:
        if self.group.size == 1 and not self.is_on_host:
            return Transfer([self.kept])
        with torch.inference_mode(False):
            if self.group.reads_peers_directly and not self.is_on_host:
                if self._mapped is None or self._versions != self._current_versions():
                    self._mapped = self.group.map_shards(self.kept, self.locations)
                if self._mapped is not None:
                    return Transfer([self._mapped])
            whole = self.group.empty(self.plan.numel, self.plan.dtype)
            if not self.is_on_host:
                return self.group.start_gather(whole, self.kept, self.locations)
            own_part = whole[self.kept_range.start : self.kept_range.stop]
            uploaded = host_copies().to_device(own_part, self.kept)
            if self.group.size == 1:
                return Transfer([whole], uploaded)
            with host_copies().behind_uploads():
                return self.group.through_backend().start_gather(whole, own_part, {})

    def _view(self, whole: torch.Tensor, index: int) -> torch.Tensor:
        span = self.plan.spans[index]
        return self.entries[index].unflatten(whole[span.start : span.stop])

    def _unpinned(self) -> list[tuple[int, Entry]]:
        return [(index, entry) for index, entry in enumerate(self.entries) if not self.pins[index]]

    def _edited(self) -> list[int]:
        return [
            index
            for index, entry in self._unpinned()
            if entry.parameter._version != self._versions[index]
            or released.data_was_used(entry.parameter)
        ]

    def _empty_parameters(self) -> None:
        self.whole = None
        for index, entry in self._unpinned():
            released.release(entry.parameter, self._placeholders[index])


class Slot(NamedTuple):
    """Where a stage 3 parameter lives."""

    weights: Weights
    index: int  # type: ignore[assignment]


def slot_of(parameter: torch.Tensor) -> Slot | None:
    """The parameter's slot, or None for an ordinary tensor."""
    return vars(parameter).get(_SLOT)


def current_value(parameter: nn.Parameter) -> torch.Tensor:
    """A parameter's value, for reading only. It is gathered if need be."""
    slot = slot_of(parameter)
    return parameter.detach() if slot is None else slot.weights.read(slot.index)


def make_ordinary(parameter: nn.Parameter, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Turn any parameter into a plain one that holds `convert` of its value."""
    released.restore(parameter, convert(current_value(parameter)))
    forget_slot(parameter)


def forget_slot(parameter: nn.Parameter) -> None:
    """Remove what `publish_for_other_libraries` set."""
    for name in (_SLOT, *_DS_ATTRIBUTES):
        vars(parameter).pop(name, None)


def checked_value(entry: Entry) -> torch.Tensor:
    """The parameter's elements, which must still fit its place in the bucket."""
    value = entry.parameter.detach()
    if value.shape != entry.shape or value.dtype != entry.dtype:
        raise _changed(entry, value.dtype, value.shape)
    return value


def _changed(entry: Entry, dtype: torch.dtype, shape: torch.Size) -> UnsupportedError:
    return UnsupportedError(
        f"{entry.name} changed from {entry.dtype} {list(entry.shape)} to {dtype} {list(shape)} "
        "after `initialize`. Make that change before `initialize`."
    )
