"""Filling and emptying a bucket's parameters at stage 3.

Note [Resharding]
-----------------
Each all-gather fills a new buffer, and resharding only drops our references to it. A view that has
escaped, such as a slice that a block returned, keeps the old buffer alive. So resharding too early
can cost memory or another all-gather, but can never leave a tensor pointing at freed memory.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from zerocore.torch_internals import as_plain_tensors
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import BucketPlan
from zerocore.zero.stage3.sharded_param import (
    OWNER,
    ZeroParamStatus,
    expect_edits,
    is_data_edited,
    may_be_edited,
    to_sharded,
    to_unsharded,
)
from zerocore.zero.views import changed_error, versions

_DS_ATTRIBUTES = ("ds_id", "ds_name", "ds_numel", "ds_shape", "ds_status", "ds_tensor")
_ds_ids = itertools.count()


class ShardedViews:
    """Parameters that are views of the unsharded bucket, or else empty; see Note [Resharding].

    A *summoned* parameter, inside `GatheredParameters`, has storage of its own and is left alone.
    """

    def __init__(self, plan: BucketPlan, device: torch.device) -> None:
        self.unsharded: torch.Tensor | None = None
        self.summoned: Counter[int] = Counter()
        self._plan = plan
        self._versions: list[int] = []  # At the last `attach`.
        infos = plan.infos if plan.sharding.reshards else ()
        self._placeholders = [torch.empty(0, dtype=info.dtype, device=device) for info in infos]

    @property
    def is_all_summoned(self) -> bool:
        """Whether every parameter has its elements without an all-gather."""
        return len(self.summoned) == len(self._plan.infos)

    @property
    def was_only_read(self) -> bool:
        """Whether the last unsharded buffer is known to be as it was gathered."""
        return self._versions == versions(self._plan)

    def attach(self, unsharded: torch.Tensor) -> None:
        """Give the parameters their elements."""
        self.unsharded = unsharded
        with torch.inference_mode(False):
            for index, info in self._not_summoned():
                to_unsharded(info.parameter, self._plan.view(unsharded, index), watch=True)
        self._versions = versions(self._plan)

    def detach(self, was_edited: bool = False) -> None:
        """Empty the parameters."""
        self.unsharded = None
        # An edit that was undone has still parted a mapped page from its shard.
        if was_edited or any(may_be_edited(info.parameter) for info in self._plan.infos):
            self._versions = []
        for index, info in self._not_summoned():
            to_sharded(info.parameter, self._placeholders[index])

    def expect_edits(self) -> None:
        """The script is given a view of the unsharded bucket that has a version of its own."""
        for _, info in self._not_summoned():
            expect_edits(info.parameter)

    def edited(self) -> list[int]:
        """The parameters that have changed since `attach`, or still can through a held `.data`."""
        counts = versions(self._plan)
        return [
            index
            for index, info in self._not_summoned()
            if counts[index] != self._versions[index] or is_data_edited(info.parameter)
        ]

    def check_dtypes(self) -> None:
        """`Module.to` casts a sharded parameter without touching its shards."""
        with as_plain_tensors():
            for info in self._plan.infos:
                if info.parameter.dtype != info.dtype:
                    raise changed_error(info, info.parameter.dtype, info.shape)

    def summon(self, indices: Sequence[int], gather: Callable[[], torch.Tensor]) -> None:
        """Give parameters a copy of their value, until as many calls to `dismiss`."""
        if missing := [index for index in indices if index not in self.summoned]:
            unsharded = gather()
            for index in missing:
                parameter = self._plan.infos[index].parameter
                value = self._plan.view(unsharded, index).to(parameter.dtype, copy=True)
                to_unsharded(parameter, value)
        self.summoned.update(indices)

    def dismiss(self, index: int) -> None:
        """Undo one `summon`. The copy is dropped, with any edits."""
        self.summoned[index] -= 1
        if self.summoned[index]:
            return
        del self.summoned[index]
        parameter = self._plan.infos[index].parameter
        if self.unsharded is None:
            to_sharded(parameter, parameter.new_empty(0))
        else:
            to_unsharded(parameter, self._plan.view(self.unsharded, index), watch=True)

    def _not_summoned(self) -> list[tuple[int, ParamInfo]]:
        return [pair for pair in enumerate(self._plan.infos) if pair[0] not in self.summoned]


def set_ds_attributes(info: ParamInfo, shard: torch.Tensor, bucket: object) -> None:
    """Set what other libraries know a stage 3 parameter by. It also keeps its bucket alive."""
    attributes = vars(info.parameter)
    attributes.setdefault("ds_id", next(_ds_ids))
    attributes.update(
        ds_name=info.name,
        ds_numel=info.shape.numel(),
        ds_shape=info.shape,
        ds_status=ZeroParamStatus.AVAILABLE,
        ds_tensor=shard,
    )
    attributes[OWNER] = bucket


def remove_ds_attributes(parameter: torch.Tensor) -> None:
    """Undo `set_ds_attributes`."""
    for name in (OWNER, *_DS_ATTRIBUTES):
        vars(parameter).pop(name, None)
