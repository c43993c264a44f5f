"""A bucket's weights: the range that this rank keeps, and its parameters' link to it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Group
from zerocore.errors import UnsupportedError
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
        self._views = [self._view_of_kept(index) for index in range(len(self.entries))]
        for entry, view in zip(self.entries, self._views, strict=True):
            released.restore(entry.parameter, view)

    def _view_of_kept(self, index: int) -> torch.Tensor:
        """With a storage object of its own, so that saving one parameter does not save them all."""
        span, width = self.plan.spans[index], self.plan.dtype.itemsize
        own = self.kept.untyped_storage()[span.start * width : span.stop * width]
        return self.entries[index].unflatten(self.kept.new_empty(0).set_(own))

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
        values = {
            index: checked_value(entry)
            for index, (entry, view) in enumerate(zip(self.entries, self._views, strict=True))
            if entry.parameter.data_ptr() != view.data_ptr()
        }
        for index in values:
            # The script may hold the old `.data`, to put it back after trying averaged weights.
            old = self._views[index].untyped_storage()
            if hasattr(old, "_swap_data_ptr_"):  # Not in torch 2.11.
                old._swap_data_ptr_(old.clone())
        for index in values:
            self._views[index] = self._view_of_kept(index).copy_(values[index])
            self.entries[index].parameter.data = self._views[index]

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
        raise changed_error(entry, value.dtype, value.shape)
    return value


def changed_error(entry: Entry, dtype: torch.dtype, shape: torch.Size) -> UnsupportedError:
    """The refusal of a parameter that no longer fits its bucket."""
    return UnsupportedError(
        f"{entry.name} changed from {entry.dtype} {list(entry.shape)} to {dtype} {list(shape)} "
        "after `initialize`. Make that change before `initialize`."
    )
