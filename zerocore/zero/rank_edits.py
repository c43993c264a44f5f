"""Refusing an update of weights that the ranks have edited differently.

Each rank keeps or updates its own part of a parameter, so the result would be a mix of them.
"""

from collections.abc import Sequence

import torch
from torch import nn

from zerocore.comm.order import Order
from zerocore.comm.world import name_ranks
from zerocore.errors import RankMismatchError
from zerocore.zero.bucket import Bucket
from zerocore.zero.fingerprint import digests, fingerprint
from zerocore.zero.params import Fragment
from zerocore.zero.views import checked_value

_ROUNDING = 1e-5  # Some kernels give the same edit other last bits on each rank.


def check_same_edits(
    order: Order, buckets: Sequence[Bucket], call: str, along: tuple[float, ...] = ()
) -> bool:
    """A barrier, which raises on all ranks if their copies of a parameter differ, and would mix.

    Where no rank has edited anything, or all have made the same edits, it takes no further round.
    It returns whether all ranks pass the same `along`, which saves the caller a round.
    """
    shared = [bucket for bucket in buckets if bucket.group.size > 1]
    edited = [bucket.fragments[index] for bucket in shared for index in bucket.edited()]
    edited = list(filter(_would_mix, edited))
    values = digests([fingerprint(checked_value(fragment.info)) for fragment in edited])
    own = dict(zip(map(_key, edited), values, strict=True))
    alongs, numbers = order.exchange(call, along, hash(tuple(own.items())) % 2**52)
    if min(numbers) != max(numbers):
        by_rank = order.all_gather_object(call, own)
        suspects = [
            fragment
            for bucket in sorted(shared, key=lambda bucket: bucket.key)
            for fragment in bucket.fragments
            if len({by_rank[rank].get(_key(fragment)) for rank in bucket.group.ranks}) > 1
        ]
        _compare_with_first_rank(order, suspects, call)
    for bucket in shared:
        bucket.edits.note_agreement()
    return len(alongs) == 1


def _would_mix(fragment: Fragment) -> bool:
    """Not if each rank keeps its own copy, or if every lookup makes the edit again."""
    parameter, bucket = fragment.info.parameter, fragment.bucket
    if parameter.requires_grad and bucket.plan.is_trained:
        return True
    sharding = bucket.plan.sharding
    if not (sharding.reshards or (bucket.plan.is_trained and sharding.optimizer_shards > 1)):
        return False
    assert bucket.model is not None
    tables = (
        m for m in bucket.model.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
    )
    return not any(table.weight is parameter and table.max_norm for table in tables)


def _key(fragment: Fragment) -> int:
    return hash((fragment.bucket.key, fragment.index))


def _compare_with_first_rank(order: Order, suspects: Sequence[Fragment], call: str) -> None:
    # A rank that has edited nothing may need its peers to all-gather the parameter.
    values = [each.info.flatten(each.bucket.read(each.index)) for each in suspects]
    order.barrier(call)
    differing = None
    for fragment, value in zip(suspects, values, strict=True):
        group = fragment.bucket.group
        first = value.to(group.device, copy=True)
        group.broadcast(first, group.ranks[0])
        if differing is None and not _is_close(value.to(group.device), first):
            differing = fragment.info.name, group.ranks[0]
    by_rank = order.all_gather_object(call, differing)
    if found := next(filter(None, by_rank.values()), None):
        ranks = [rank for rank, theirs in by_rank.items() if theirs == found]
        raise RankMismatchError(
            f"{found[0]} was edited in place, and now differs between rank {found[1]} and "
            f"{name_ranks(ranks)}. Make the same edit on every rank. In place of nn.Embedding's "
            "max_norm, which edits only the rows that a rank looks up, call "
            "`weight.data.renorm_(2, 0, max_norm)` after each step. If each rank is meant to have "
            "its own values, use zerocore.mark_local."
        )


def _is_close(own: torch.Tensor, first: torch.Tensor) -> bool:
    if not first.is_floating_point():
        return torch.equal(own, first)
    rounding = max(_ROUNDING, torch.finfo(first.dtype).eps)
    typical = float(first.nan_to_num(0, 0, 0).abs().mean().nan_to_num())
    return torch.allclose(own, first, rounding, _ROUNDING * typical, equal_nan=True)
