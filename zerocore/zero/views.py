"""Pointing parameters at a bucket's memory, and noticing what the script does to them."""

import torch

from zerocore.errors import UnsupportedError
from zerocore.torch_internals import as_plain_tensors, has_views, move_to_private_copy
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import BucketPlan
from zerocore.zero.stage3.sharded_param import to_unsharded


class PersistentViews:
    """Parameters that always have their elements, as views of the parameter shard."""

    def __init__(self, plan: BucketPlan) -> None:
        self._plan = plan
        self._views: list[torch.Tensor] = []

    def attach(self, flat: torch.Tensor) -> None:
        """Make the parameters views of `flat`."""
        self._views = [self._view(flat, index) for index in range(len(self._plan.infos))]
        for info, view in zip(self._plan.infos, self._views, strict=True):
            to_unsharded(info.parameter, view)

    def reattach(self, flat: torch.Tensor) -> None:
        """Copy in, and point back at `flat`, each parameter whose `.data` the script has set."""
        values = {
            index: checked_value(info)
            for index, (info, view) in enumerate(zip(self._plan.infos, self._views, strict=True))
            if info.parameter.data_ptr() != view.data_ptr()
        }
        for index in values:
            # The script may hold the old `.data`, to put it back after trying averaged weights.
            move_to_private_copy(self._views[index].untyped_storage())
        for index, value in values.items():
            self._views[index] = self._view(flat, index).copy_(value)
            self._plan.infos[index].parameter.data = self._views[index]

    def _view(self, flat: torch.Tensor, index: int) -> torch.Tensor:
        """With a storage object of its own, so that saving one parameter does not save them all."""
        span, width = self._plan.spans[index], self._plan.dtype.itemsize
        own = flat.untyped_storage()[span.start * width : span.stop * width]
        return self._plan.infos[index].unflatten(flat.new_empty(0).set_(own)).data


def has_aliases(plan: BucketPlan) -> bool:
    """Whether the script keeps a tensor that shares memory with a persistent parameter."""
    return any(has_views(info.parameter, known=1) for info in plan.infos)


def versions(plan: BucketPlan) -> list[int]:
    """For each parameter, a number that grows with each in-place edit, but for `.data`'s."""
    with as_plain_tensors():
        return [info.parameter._version for info in plan.infos]


def checked_value(info: ParamInfo) -> torch.Tensor:
    """The parameter's elements, which must still fit its place in the bucket."""
    value = info.parameter.detach()
    if value.shape != info.shape or value.dtype != info.dtype:
        raise changed_error(info, value.dtype, value.shape)
    return value


def changed_error(info: ParamInfo, dtype: torch.dtype, shape: torch.Size) -> UnsupportedError:
    """The refusal of a parameter that no longer fits its bucket."""
    return UnsupportedError(
        f"{info.name} changed from {info.dtype} {list(info.shape)} to {dtype} {list(shape)} "
        "after `initialize`. Make that change before `initialize`, or assign a new nn.Parameter."
    )
