"""Reading sharded parameters one after another, with one all-gather for each bucket."""

from dataclasses import dataclass

import torch

from zerocore.torch_internals import as_plain_tensors
from zerocore.zero.bucket import Bucket


@dataclass
class _Gathered:
    output: torch.Tensor
    unread: set[int]
    state: list[int]


class ReadAhead:
    """Keeps the last unit's all-gathers, for those of its parameters that have yet to be read.

    Frameworks hand a model to an inference engine with a `GatheredParameters` for each parameter.
    """

    def __init__(self) -> None:
        self._gathered: dict[Bucket, _Gathered] = {}

    def gather(self, bucket: Bucket, indices: list[int]) -> torch.Tensor:
        """As `Bucket.gather`, for reading these parameters, inside `passes.reading`."""
        if bucket.is_unsharded or not (bucket.needs_peers or bucket.is_offloaded):
            return bucket.gather()
        if any(_unit_of(other) != _unit_of(bucket) for other in self._gathered):
            self.clear()
        known = self._gathered.pop(bucket, None)
        is_fresh = known and known.state == _state_of(bucket) and not bucket.order.kept.has_lent
        if not (known and is_fresh and known.unread.issuperset(indices)):
            del known
            output = bucket.gather()
            known = _Gathered(output, set(range(len(bucket.fragments))), _state_of(bucket))
        known.unread.difference_update(indices)
        if known.unread:
            self._gathered[bucket] = known
        return known.output

    def clear(self) -> None:
        """Free the memory."""
        self._gathered.clear()


def _unit_of(bucket: Bucket) -> tuple[int, str | None]:
    return bucket.key.serial, bucket.plan.infos[0].unit


def _state_of(bucket: Bucket) -> list[int]:
    """It changes with the weights, and whenever some rank is known to have lent its shard."""
    with as_plain_tensors():
        versions = [info.parameter._version for info in bucket.plan.infos]
    return [*versions, bucket.edits.total(), bucket.order.kept.epoch]
