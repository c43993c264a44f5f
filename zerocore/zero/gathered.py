"""`zero.GatheredParameters`: reading and editing stage 3 parameters outside forward."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from zerocore.errors import UsageError
from zerocore.zero.adoption import return_freed_memory
from zerocore.zero.construction import shard_alone, shard_pending
from zerocore.zero.residency import residency
from zerocore.zero.sharded_weights import ShardedWeights
from zerocore.zero.weights import Weights, checked_value, forget_slot, slot_of


class GatheredParameters:
    """A block in which the given parameters are whole. All ranks enter it.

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
        self._indices: dict[Weights, list[int]] = {}

    def __enter__(self) -> None:
        shard_pending(self._parameters)
        by_bucket = defaultdict(set)
        for slot in filter(None, map(slot_of, self._parameters)):
            by_bucket[slot.weights].add(slot.index)
        # Callers pass sets, whose order differs between ranks.
        ordered = sorted(by_bucket, key=lambda weights: weights.key)
        self._indices = {weights: sorted(by_bucket[weights]) for weights in ordered}
        if ordered and self._modifier_rank not in (None, *range(dist.get_world_size())):
            raise UsageError(
                f"modifier_rank is {self._modifier_rank}, but the job has "
                f"{dist.get_world_size()} ranks. Name the rank that edits, or None."
            )
        with torch.inference_mode(False):
            for weights, indices in self._indices.items():
                if isinstance(weights, ShardedWeights):
                    weights.pin(indices)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        for weights, indices in self._indices.items():
            if error is None and self._modifier_rank is not None and self._keep_edits(weights):
                continue
            if isinstance(weights, ShardedWeights):
                for index in indices:
                    weights.unpin(index)
                if weights not in residency.usages:  # Still loading, so not in a hot loop.
                    return_freed_memory(weights.plan.numel)

    def _keep_edits(self, weights: Weights) -> bool:
        """Spread the modifier's values. Returns whether the parameter has moved to a new bucket."""
        sharers, entries = weights.sharers, weights.entries
        # Where the modifier has no copy, the first rank that has one stands in for it.
        source = self._modifier_rank if self._modifier_rank in sharers.ranks else sharers.ranks[0]
        first = entries[0]
        has_no_engine = isinstance(weights, ShardedWeights) and weights not in residency.usages
        changed = (first.parameter.shape, first.parameter.dtype) != (first.shape, first.dtype)
        if has_no_engine and len(entries) == 1 and changed:  # As when embeddings are resized.
            forget_slot(first.parameter)
            first.parameter.data = value = first.parameter.data.to(sharers.device).contiguous()
            sharers.broadcast(value.view(-1), source)
            shard_alone(
                first.parameter, first.name, sharers, weights.coordinator, weights.plan.offload
            )
            return True

        with weights.fence(f"GatheredParameters ({entries[self._indices[weights][0]].name})"):
            for index in self._indices[weights]:
                entry = entries[index]
                flat = entry.flatten(checked_value(entry)).to(sharers.device, copy=True)
                sharers.broadcast(flat, source)
                weights.write(index, entry.unflatten(flat))
        return False
