"""Pointing parameters at a bucket's memory, and following those that have left it.

Note [Outside the bucket]
-------------------------
In PyTorch, whatever shares a parameter's memory sees its updates: a `state_dict()` from before
`initialize`, a tensor that was assigned to `.data`, or another process after `share_memory_`. So
while its memory is shared, a persistent parameter stays there. It is copied into the bucket before
each update, and back afterwards.
"""

import torch

from zerocore.errors import UnsupportedError
from zerocore.torch_internals import has_tensors, has_views
from zerocore.zero.aliases import is_shared_with_script, move_to_private_copies
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import BucketPlan
from zerocore.zero.stage3.sharded_param import to_unsharded


class PersistentViews:
    """Parameters that always have their elements, as views of the parameter shard."""

    def __init__(self, plan: BucketPlan) -> None:
        self._plan = plan
        self._places: dict[int, int] = {}  # The address of each parameter that has elements.
        self._storages: dict[int, torch.UntypedStorage] = {}  # Where each was last seen.

    @property
    def has_aliases(self) -> bool:
        """Whether the script can read a parameter's memory without using the parameter."""
        return self.has_outsiders or any(has_views(info.parameter) for info in self._plan.infos)

    @property
    def has_outsiders(self) -> bool:
        """Whether some parameter is outside the bucket."""
        return bool(self._outside())

    def attach(self, flat: torch.Tensor) -> None:
        """Give the parameters the values in `flat`, as views of it where they may move."""
        for index, info in enumerate(self._plan.infos):
            self._settle(flat, index, is_shared_with_script(info, flat.device))
            if info.numel:
                self._places[index] = self._plan.view(flat, index).data_ptr()
        self.copy_out(flat)

    def copy_in(self, flat: torch.Tensor) -> None:
        """Put the values of parameters that are elsewhere into `flat`."""
        infos = self._plan.infos
        stays_out = {
            index: is_shared_with_script(infos[index], flat.device)
            for index, place in self._places.items()
            if not _is_at(infos[index], place)
        }
        # The script may hold the old `.data`, to put it back after trying averaged weights.
        left = (self._storages[index] for index in stays_out if self._is_in_place(index))
        move_to_private_copies([storage for storage in left if has_tensors(storage)])
        for index, stays in stays_out.items():
            self._plan.view(flat, index).copy_(checked_value(infos[index]))
            self._settle(flat, index, stays)

    def copy_out(self, flat: torch.Tensor, only: int | None = None) -> None:
        """Give parameters that are outside the bucket the values in `flat`."""
        for index in self._outside():
            if only in (None, index):
                self._over(self._storages[index], flat, index).copy_(self._plan.view(flat, index))

    def _outside(self) -> list[int]:
        return [index for index in self._places if not self._is_in_place(index)]

    def _is_in_place(self, index: int) -> bool:
        return self._storages[index].data_ptr() == self._places[index]

    def _settle(self, flat: torch.Tensor, index: int, stays_out: bool) -> None:
        parameter = self._plan.infos[index].parameter
        if not stays_out:
            # With a storage object of its own, so that saving one parameter does not save them all.
            span, width = self._plan.spans[index], self._plan.dtype.itemsize
            own = flat.untyped_storage()[span.start * width : span.stop * width]
            with torch.inference_mode(False):
                to_unsharded(parameter, self._over(own, flat, index))
        self._storages[index] = parameter.untyped_storage()

    def _over(self, storage: torch.UntypedStorage, like: torch.Tensor, index: int) -> torch.Tensor:
        return self._plan.infos[index].unflatten(like.new_empty(0).set_(storage))


def _is_at(info: ParamInfo, place: int) -> bool:
    parameter = info.parameter
    return (
        parameter.data_ptr() == place
        and parameter.is_contiguous()
        and parameter.shape == info.shape
    )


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
