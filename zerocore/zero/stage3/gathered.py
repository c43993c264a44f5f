"""`zero.GatheredParameters`: reading and editing stage 3 parameters outside forward."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zerocore.errors import UsageError
from zerocore.zero.adoption import return_freed_memory
from zerocore.zero.bucket import Bucket
from zerocore.zero.params import lookup
from zerocore.zero.stage3.init import shard_alone, shard_pending
from zerocore.zero.stage3.scheduler import scheduler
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
        self.modifier_rank = modifier_rank
        self._indices: dict[Bucket, list[int]] = {}
        self._undo = ExitStack()

    def __enter__(self) -> None:
        shard_pending(self._parameters)
        by_bucket = defaultdict(set)
        for fragment in filter(None, map(lookup, self._parameters)):
            if fragment.bucket.plan.stage == 3:
                by_bucket[fragment.bucket].add(fragment.index)
        # Callers pass sets, whose order differs between ranks.
        ordered = sorted(by_bucket, key=lambda bucket: bucket.key)
        self._indices = {bucket: sorted(by_bucket[bucket]) for bucket in ordered}
        if ordered and self.modifier_rank not in (None, *range(dist.get_world_size())):
            raise UsageError(
                f"modifier_rank is {self.modifier_rank}, but the job has "
                f"{dist.get_world_size()} ranks. Name the rank that edits, or None."
            )
        with torch.inference_mode(False):
            for bucket, indices in self._indices.items():
                if bucket.plan.sharding.reshards:
                    bucket.views.summon(indices, partial(scheduler.read_ahead.gather, bucket))
        if any(bucket.model for bucket in ordered):
            # Autograd would save the parameters themselves, which are empty again by backward.
            self._undo.enter_context(scheduler.saving_tensors())
            scheduler.gathered.append(self)
            self._undo.callback(scheduler.gathered.remove, self)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._undo.close()
        keeps_edits = error is None and self.modifier_rank is not None
        for bucket, indices in self._indices.items():
            # Where the modifier has no copy, the first rank that has one stands in for it.
            ranks, infos = bucket.group.ranks, bucket.plan.infos
            source = self.modifier_rank if self.modifier_rank in ranks else ranks[0]
            if keeps_edits and _is_resized(bucket):
                _shard_anew(bucket, source)
                continue
            values = {index: checked_value(infos[index]) for index in indices if keeps_edits}
            for index in indices if bucket.plan.sharding.reshards else ():
                bucket.views.dismiss(index)  # First, or writing would change what autograd saved.
            if values:
                _write(bucket, values, source)
            if bucket.model is None:  # Still loading, so not in a hot loop.
                return_freed_memory(bucket.plan.numel)


@contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """A block in which all weights of a model, or of an engine, are unsharded."""
    with GatheredParameters(model.parameters()):
        yield model


@contextmanager
def outside_gathered_parameters(model: object) -> Iterator[None]:
    """Leave the blocks that have some of a `ShardedModel`'s parameters, and then enter them again.

    Their copies would otherwise miss a change to the shards, and undo it on exit.
    """
    blocks = [b for b in scheduler.gathered if any(each.model is model for each in b._indices)]
    for block in reversed(blocks):
        block.__exit__(None, None, None)
    try:
        yield
    except BaseException:
        for block in blocks:  # The script's exit has nothing left to do.
            block._indices = {}
        raise
    for block in blocks:
        block.__enter__()


def _is_resized(bucket: Bucket) -> bool:
    """Whether it has one parameter from `zero.Init`, and that has another shape or dtype now."""
    info, *others = bucket.plan.infos
    is_alone = bucket.plan.sharding.reshards and bucket.model is None and not others
    return is_alone and (info.parameter.shape, info.parameter.dtype) != (info.shape, info.dtype)


def _shard_anew(bucket: Bucket, source: int) -> None:
    group, (info,) = bucket.group, bucket.plan.infos
    info.parameter.data = value = info.parameter.data.to(group.device).contiguous()
    group.broadcast(value.view(-1), source)
    shard_alone(info.parameter, info.name, group.through_backend(), bucket.home)


def _write(bucket: Bucket, values: dict[int, torch.Tensor], source: int) -> None:
    """Put the source's values into the shards, and let go of each."""
    group, infos = bucket.group, bucket.plan.infos
    with group.writing_shards(f"GatheredParameters ({infos[min(values)].name})"):
        for index in list(values):
            flat = infos[index].flatten(values.pop(index)).to(group.device, copy=True)
            group.broadcast(flat, source)
            bucket.write(index, infos[index].unflatten(flat))
