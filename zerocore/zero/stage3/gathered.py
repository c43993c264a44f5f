"""`zero.GatheredParameters`: reading and editing stage 3 parameters outside forward."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from zerocore.errors import UsageError
from zerocore.zero.adoption import return_freed_memory
from zerocore.zero.bucket import Bucket
from zerocore.zero.params import lookup
from zerocore.zero.stage3.init import shard_alone, shard_pending
from zerocore.zero.store import PARAM
from zerocore.zero.views import checked_value


class GatheredParameters:
    """A block in which the given parameters are unsharded. All ranks enter it.

    On exit, the edits of global rank `modifier_rank` reach all ranks; with None, edits are
    dropped. Ordinary tensors are ignored. `fwd_module` is never needed, and has no effect.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        given = [params] if isinstance(params, torch.Tensor) else params
        self._parameters = [p for p in given or () if p is not None] if enabled else []
        self._modifier_rank = modifier_rank
        self._indices: dict[Bucket, list[int]] = {}

    def __enter__(self) -> None:
        shard_pending(self._parameters)
        by_bucket = defaultdict(set)
        for fragment in filter(None, map(lookup, self._parameters)):
            if fragment.bucket.plan.stage == 3:
                by_bucket[fragment.bucket].add(fragment.index)
        # Callers pass sets, whose order differs between ranks.
        ordered = sorted(by_bucket, key=lambda bucket: bucket.key)
        self._indices = {bucket: sorted(by_bucket[bucket]) for bucket in ordered}
        if ordered and self._modifier_rank not in (None, *range(dist.get_world_size())):
            raise UsageError(
                f"modifier_rank is {self._modifier_rank}, but the job has "
                f"{dist.get_world_size()} ranks. Name the rank that edits, or None."
            )
        with torch.inference_mode(False):
            for bucket, indices in self._indices.items():
                if bucket.plan.sharding.reshards:
                    bucket.views.summon(indices, bucket.gather)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        for bucket, indices in self._indices.items():
            if error is None and self._modifier_rank is not None and self._keep_edits(bucket):
                continue
            for index in indices if bucket.plan.sharding.reshards else ():
                bucket.views.dismiss(index)
            if bucket.model is None:  # Still loading, so not in a hot loop.
                return_freed_memory(bucket.plan.numel)

    def _keep_edits(self, bucket: Bucket) -> bool:
        """Broadcast the modifier's values. Returns whether the parameter has a new bucket."""
        group, infos = bucket.group, bucket.plan.infos
        # Where the modifier has no copy, the first rank that has one stands in for it.
        source = self._modifier_rank if self._modifier_rank in group.ranks else group.ranks[0]
        first, parameter = infos[0], infos[0].parameter
        is_alone = bucket.plan.sharding.reshards and bucket.model is None and len(infos) == 1
        if is_alone and (parameter.shape, parameter.dtype) != (first.shape, first.dtype):
            parameter.data = value = parameter.data.to(group.device).contiguous()  # It was resized.
            group.broadcast(value.view(-1), source)
            offload = bucket.is_offloaded, bucket.store.declared[PARAM].is_pinned
            shard_alone(parameter, first.name, group.through_backend(), *offload)
            return True

        with group.writing_shards(f"GatheredParameters ({infos[self._indices[bucket][0]].name})"):
            for index in self._indices[bucket]:
                flat = infos[index].flatten(checked_value(infos[index])).to(group.device, copy=True)
                group.broadcast(flat, source)
                bucket.write(index, infos[index].unflatten(flat))
        return False
