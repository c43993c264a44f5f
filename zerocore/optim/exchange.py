"""Giving each parameter to one rank, its *owner*, for work that needs all of its elements."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby

import torch

from zerocore.comm.world import Ranks
from zerocore.phases import phase
from zerocore.zero.bucket import Bucket
from zerocore.zero.layout import overlap
from zerocore.zero.params import Fragment

Owners = Mapping[Fragment, int]
Tensors = dict[Fragment, torch.Tensor]

_BATCH_NUMEL = 2**24  # How much of a rank's shards one all-to-all may take from several buckets.


def assign_owners(
    fragments: Iterable[Fragment], cost: Callable[[Fragment], int], fixed: Owners
) -> dict[Fragment, int]:
    """The dearest parameter goes to the rank with the least work, and so on. All ranks agree."""
    by_ranks: dict[Ranks, list[Fragment]] = defaultdict(list)
    for fragment in fragments:
        by_ranks[fragment.info.placement.ranks].append(fragment)
    owners = {}
    for ranks, members in by_ranks.items():
        loads = dict.fromkeys(ranks, 0)
        for fragment in (each for each in members if each in fixed):
            owners[fragment] = fixed[fragment]
            loads[fixed[fragment]] += cost(fragment)
        heap = sorted((load, rank) for rank, load in loads.items())
        for fragment in sorted((f for f in members if f not in fixed), key=cost, reverse=True):
            load, owners[fragment] = heap[0]
            heapq.heapreplace(heap, (load + cost(fragment), owners[fragment]))
    return owners


def in_batches(buckets: Iterable[Bucket]) -> list[list[Bucket]]:
    """Buckets that can share an all-to-all, in an order on which all ranks agree.

    On many ranks a bucket has few owners, and the other links would be idle while those receive.
    """

    def kind(bucket: Bucket) -> tuple[Ranks, int, str]:
        return bucket.group.ranks, bucket.plan.sharding.optimizer_shards, str(bucket.plan.dtype)

    batches: list[list[Bucket]] = []
    for _, alike in groupby(sorted(buckets, key=kind), kind):
        room = -1
        for bucket in alike:
            if bucket.plan.optimizer_numel > room:
                batches.append([])
                room = _BATCH_NUMEL
            batches[-1].append(bucket)
            room -= bucket.plan.optimizer_numel
    return batches


class Exchange:
    """Moves flat tensors between fragments and their owners, in one all-to-all.

    A call takes fragments of one of `in_batches`, and all their ranks make it with the same ones.
    One that has no owner belongs to every rank, which it can only if its bucket is not sharded.
    """

    def __init__(self, owners: Owners, rank: int) -> None:
        self.owners, self._rank = owners, rank
        self._pieces = {f: _pieces_of(f) for f, owner in owners.items() if owner == rank}

    def is_here(self, fragment: Fragment) -> bool:
        """Whether this rank works on the whole parameter."""
        return self.owners.get(fragment, self._rank) == self._rank

    def gather(self, parts: Tensors, device: torch.device) -> Tensors:
        """This rank's parameters, joined from each rank's `parts`."""
        if (bucket := _sharded_bucket(parts)) is None:
            return {f: part.to(device) for f, part in parts.items() if self.is_here(f)}
        dtype = next(iter(parts.values())).dtype
        wholes = {
            f: torch.empty(f.info.numel, dtype=dtype, device=device)
            for f in filter(self.is_here, parts)
        }
        _all_to_all(bucket, self._by_owner(parts), self._by_holder(wholes), dtype)
        return wholes

    def scatter(self, wholes: Tensors, parts: Tensors) -> None:
        """The way back, which overwrites `parts`."""
        if (bucket := _sharded_bucket(parts)) is not None:
            dtype = next(iter(parts.values())).dtype
            own = {f: wholes[f] for f in filter(self.is_here, parts)}
            _all_to_all(bucket, self._by_holder(own), self._by_owner(parts), dtype)
            return
        for fragment, part in parts.items():
            if self.is_here(fragment) and part.data_ptr() != wholes[fragment].data_ptr():
                part.copy_(wholes[fragment])
            if fragment in self.owners:  # An all-to-all would need a copy for each rank.
                fragment.bucket.group.broadcast(part, self.owners[fragment])

    def _by_owner(self, parts: Tensors) -> dict[int, list[torch.Tensor]]:
        by_rank = defaultdict(list)
        for fragment, part in parts.items():
            if fragment.numel:
                by_rank[self.owners[fragment]].append(part)
        return by_rank

    def _by_holder(self, wholes: Tensors) -> dict[int, list[torch.Tensor]]:
        by_rank = defaultdict(list)
        for fragment, whole in wholes.items():
            for rank, elements in self._pieces[fragment]:
                by_rank[rank].append(whole[elements])
        return by_rank


def _sharded_bucket(parts: Tensors) -> Bucket | None:
    return next((f.bucket for f in parts if f.bucket.plan.sharding.optimizer_shards > 1), None)


def _pieces_of(fragment: Fragment) -> list[tuple[int, slice]]:
    """The ranks that have some of the parameter's elements, and which."""
    plan = fragment.bucket.plan
    pieces = (overlap(plan.spans[fragment.index], shard)[0] for shard in plan.optimizer_shards)
    return [(r, piece) for r, piece in zip(plan.sharding.ranks, pieces, strict=True) if piece.stop]


def _all_to_all(
    bucket: Bucket,
    sends: dict[int, list[torch.Tensor]],
    receives: dict[int, list[torch.Tensor]],
    dtype: torch.dtype,
) -> None:
    """The tensors may be on the host. Only the device is connected to the other ranks."""
    group = bucket.group.through_backend()
    rank = group.order.rank
    for target, source in zip(receives.pop(rank, []), sends.pop(rank, []), strict=True):
        target.copy_(source)

    def lay_out(by_rank: dict[int, list[torch.Tensor]]) -> tuple[torch.Tensor, list[int], list]:
        sizes = [sum(map(len, by_rank.get(peer, ()))) for peer in group.ranks]
        tensors = [tensor for peer in group.ranks for tensor in by_rank.get(peer, ())]
        buffer = group.empty(sum(sizes), dtype)
        views = buffer.split([len(tensor) for tensor in tensors]) if tensors else ()
        return buffer, sizes, list(zip(tensors, views, strict=True))

    outgoing, send_sizes, sources = lay_out(sends)
    incoming, receive_sizes, targets = lay_out(receives)
    for source, view in sources:
        view.copy_(source)
    with phase("communication"):
        group.all_to_all(incoming, outgoing, receive_sizes, send_sizes).wait()
    for target, view in targets:
        target.copy_(view)
