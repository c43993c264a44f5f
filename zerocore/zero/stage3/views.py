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
from functools import partial

import torch

from zerocore.comm.collectives import Collectives
from zerocore.torch_internals import as_plain_tensors
from zerocore.zero.edits import Edits
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import BucketPlan
from zerocore.zero.stage3.sharded_param import ZeroParamStatus, to_sharded, to_unsharded
from zerocore.zero.views import changed_error

_OWNER = "_zerocore_bucket"
_ATTRIBUTES = (_OWNER, "__getstate__", "ds_id", "ds_name", "ds_numel", "ds_shape", "ds_status")
_ds_ids = itertools.count()


class ShardedViews:
    """Parameters that are views of the unsharded bucket, or else empty; see Note [Resharding].

    A *summoned* parameter, inside `GatheredParameters`, has storage of its own and is left alone.
    """

    def __init__(self, plan: BucketPlan, edits: Edits, group: Collectives) -> None:
        self.unsharded: torch.Tensor | None = None
        self.summoned: Counter[int] = Counter()
        self._plan, self._edits, self._passes = plan, edits, group.passes
        self._versions: list[int] = []  # At the last `attach`.
        device, infos = group.device, plan.infos if plan.sharding.reshards else ()
        self._placeholders = [torch.empty(0, dtype=info.dtype, device=device) for info in infos]

    @property
    def is_all_summoned(self) -> bool:
        """Whether every parameter has its elements without an all-gather."""
        return len(self.summoned) == len(self._plan.infos)

    @property
    def was_only_read(self) -> bool:
        """Whether the last unsharded buffer is known to be as it was gathered."""
        return self._versions == self._edits.versions()

    def attach(self, unsharded: torch.Tensor) -> None:
        """Give the parameters their elements."""
        self.unsharded = unsharded
        with torch.inference_mode(False):
            for index, info in self._not_summoned():
                to_unsharded(info.parameter, self._plan.view(unsharded, index), watch=True)
        self._versions = self._edits.versions()

    def detach(self, was_edited: bool = False) -> None:
        """Empty the parameters."""
        self.unsharded = None
        # An edit that was undone has still parted a mapped page from its shard.
        if was_edited or self._edits.has_snapshots:
            self._versions = []
        self._edits.drop_snapshots()
        for index, info in self._not_summoned():
            to_sharded(info.parameter, self._placeholders[index])

    def expect_edits(self) -> None:
        """The script is given a view of the unsharded bucket that has a version of its own."""
        for index, _ in self._not_summoned():
            self._edits.snapshot(index)

    def edited(self) -> list[int]:
        """The parameters that have changed since `attach`, or still can through a held `.data`."""
        versions = self._edits.versions()
        return [
            index
            for index, _ in self._not_summoned()
            if versions[index] != self._versions[index] or self._edits.differs_from_snapshot(index)
        ]

    def check_dtypes(self) -> None:
        """`Module.to` casts a sharded parameter without touching its shards."""
        with as_plain_tensors():
            for info in self._plan.infos:
                if info.parameter.dtype != info.dtype:
                    raise changed_error(info, info.parameter.dtype, info.shape)

    def summon(self, indices: Sequence[int], gather: Callable[[list[int]], torch.Tensor]) -> None:
        """Give parameters a copy of their value, until as many calls to `dismiss`."""
        if missing := [index for index in indices if index not in self.summoned]:
            with self._passes.reading():
                unsharded = gather(missing)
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


def set_ds_attributes(info: ParamInfo, bucket: object) -> None:
    """Set what other libraries know a stage 3 parameter by. It keeps `bucket` alive."""
    attributes = vars(info.parameter)
    attributes.setdefault("ds_id", next(_ds_ids))
    attributes.update(
        ds_name=info.name,
        ds_numel=info.shape.numel(),
        ds_shape=info.shape,
        ds_status=ZeroParamStatus.AVAILABLE,
        __getstate__=partial(_without_ds_attributes, attributes),  # A pickle of it is in no bucket.
    )
    attributes[_OWNER] = bucket


def remove_ds_attributes(parameter: torch.Tensor) -> None:
    """Undo `set_ds_attributes`."""
    for name in _ATTRIBUTES:
        vars(parameter).pop(name, None)


def _without_ds_attributes(attributes: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in attributes.items() if name not in _ATTRIBUTES}
