"""`stream_weights`: handing a model to an inference engine, without ever holding all of it."""

from collections import deque
from collections.abc import Iterator
from itertools import zip_longest

import torch
import torch.distributed as dist

from zerocore.errors import UsageError
from zerocore.zero.bucket import Bucket
from zerocore.zero.model import ShardedModel
from zerocore.zero.stage3.sharded_param import is_sharded

Weights = Iterator[tuple[str, torch.Tensor]]


def stream_weights(model: ShardedModel, dtype: torch.dtype | None, to_rank: int | None) -> Weights:
    """See `Engine.stream_weights`."""
    if to_rank not in (None, *range(dist.get_world_size())):
        raise UsageError(
            f"to_rank is {to_rank}, but the job has {dist.get_world_size()} ranks. Name the rank "
            "that takes the weights, or None for all."
        )
    model.follow_changes_if_idle()
    if model.mesh.splits_layers:
        return _joined(model, dtype, to_rank)
    if to_rank in (None, model.mesh.rank):
        return _stream(model, dtype, meets_peers=to_rank is not None)
    if to_rank in model.mesh.shard:
        model.order.barrier("stream_weights")  # Which serves that rank, faster than a thread.
    return iter(())


def _joined(model: ShardedModel, dtype: torch.dtype | None, to_rank: int | None) -> Weights:
    """Under tensor parallelism the ranks that have the other parts go through them too."""
    splits = {info.name: info.split for info in model.infos}

    def whole() -> Weights:
        for name, part in _stream(model, dtype, meets_peers=to_rank is not None):
            yield name, split.join(part) if (split := splits.get(name)) else part

    if to_rank in (None, model.mesh.rank):
        return whole()
    if to_rank in model.mesh.model:
        deque(whole(), maxlen=0)
    else:
        model.order.barrier("stream_weights")
    return iter(())


def _stream(model: ShardedModel, dtype: torch.dtype | None, meets_peers: bool) -> Weights:
    def cast(weight: torch.Tensor, is_own: bool) -> torch.Tensor:
        wanted = dtype if dtype and weight.is_floating_point() else weight.dtype
        return weight.to(model.device, wanted, copy=not is_own)

    in_model = set(map(id, model.module.parameters()))
    sharded = [b for b in model.buckets if any(is_sharded(i.parameter) for i in b.plan.infos)]
    sharded.sort(key=lambda bucket: bucket.position)
    try:
        _prefetch(next(iter(sharded), None))
        for name, parameter in model.module.named_parameters():
            if not is_sharded(parameter):
                yield name, cast(parameter.detach(), is_own=False)
        for bucket, following in zip_longest(sharded, sharded[1:]):
            is_own = bucket.needs_peers and not bucket.is_unsharded
            with bucket.passes.reading():
                output = bucket.gather()
                output = output if is_own else output.clone()
            _prefetch(following)
            for index, info in enumerate(bucket.plan.infos):
                if is_sharded(info.parameter) and id(info.parameter) in in_model:
                    yield info.name, cast(bucket.plan.view(output, index), is_own=True)
            del output
    finally:
        for bucket in sharded:
            bucket.cancel_prefetch()
        if meets_peers and model.order.channel.failure is None:
            model.order.barrier("stream_weights")


def _prefetch(bucket: Bucket | None) -> None:
    if bucket is not None and bucket.needs_peers:
        bucket.prefetch()
