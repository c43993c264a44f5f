"""`zero.GatheredParameters`: reading and editing stage 3 parameters outside forward."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from zerocore.errors import UsageError
from zerocore.zero.adoption import return_freed_memory
from zerocore.zero.bucket import Bucket
from zerocore.zero.fingerprint import digests, fingerprint
from zerocore.zero.params import Fragment, ParamInfo, lookup
from zerocore.zero.stage3.init import shard_alone, shard_pending
from zerocore.zero.stage3.scheduler import scheduler
from zerocore.zero.store import PARAM
from zerocore.zero.views import checked_value

#: For some of a bucket's parameters, the rank whose value all take. None: all have the same.
_Sources = Mapping[int, int | None]

_open: list["GatheredParameters"] = []


class GatheredParameters:
    """A block in which the given parameters are unsharded. All ranks enter it.

    On exit all ranks take the values of global rank `modifier_rank`. With None, an edited parameter
    takes that of the first rank that edited it. Ordinary tensors are ignored. `fwd_module` is never
    needed, and has no effect.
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
        self._at_entry: dict[Fragment, torch.Tensor] = {}  # Fingerprints.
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
        if ordered and self._modifier_rank not in (None, *range(dist.get_world_size())):
            raise UsageError(
                f"modifier_rank is {self._modifier_rank}, but the job has "
                f"{dist.get_world_size()} ranks. Name the rank that edits, or None."
            )
        with torch.inference_mode(False):
            for bucket, indices in self._indices.items():
                if bucket.plan.sharding.reshards:
                    bucket.views.summon(indices, bucket.gather)
        if self._modifier_rank is None:
            for fragment in (b.fragments[i] for b, each in self._indices.items() for i in each):
                self._at_entry[fragment] = fingerprint(fragment.info.parameter)
        if any(bucket.model for bucket in ordered):
            # Autograd would save the parameters themselves, which are empty again by backward.
            self._undo.enter_context(scheduler.saving_tensors())
            _open.append(self)
            self._undo.callback(_open.remove, self)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._undo.close()
        at_entry, self._at_entry = self._at_entry, {}
        edits = {} if error else _find_edits(at_entry)
        sources: Mapping[Bucket, _Sources] = {}
        in_pass = {}
        if self._modifier_rank is not None and not error:
            sources = {b: self._from_modifier(b, each) for b, each in self._indices.items()}
        elif scheduler.is_active():  # Ranks may be on different paths.
            in_pass = {each.info.parameter: each.info.parameter.detach() for each in edits}
        elif not error:
            sources = self._from_editors(edits)

        for bucket, indices in self._indices.items():
            if bucket.plan.sharding.reshards:  # An ordinary parameter's `ds_tensor` is not watched.
                bucket.order.kept.has_lent = True
            edited = sources.get(bucket, {})
            if (source := edited.get(0)) is not None and _is_resized(bucket):
                _shard_anew(bucket, source)
                continue
            values = {index: checked_value(bucket.plan.infos[index]) for index in edited}
            for index in indices if bucket.plan.sharding.reshards else ():
                bucket.views.dismiss(index)  # First, or writing would change what autograd saved.
            _write(bucket, values, edited)
            if bucket.model is None:  # Still loading, so not in a hot loop.
                return_freed_memory(bucket.plan.numel)
        for parameter, value in in_pass.items():  # As any other edit in forward.
            parameter.data.copy_(value)

    def _from_modifier(self, bucket: Bucket, indices: list[int]) -> _Sources:
        # Where the modifier has no copy, the first rank that has one stands in for it.
        ranks = bucket.group.ranks
        source = self._modifier_rank if self._modifier_rank in ranks else ranks[0]
        return dict.fromkeys(indices, source)

    def _from_editors(self, edits: Mapping[Fragment, int]) -> Mapping[Bucket, _Sources]:
        """One round tells the ranks that are in this block of each other's edits."""
        sources: dict[Bucket, dict[int, int | None]] = defaultdict(dict)
        own = {(*each.bucket.key, each.index): digest for each, digest in edits.items()}
        orders = dict.fromkeys(bucket.order for bucket in self._indices if bucket.group.size > 1)
        reports = {order: order.poll("GatheredParameters", own or None) for order in orders}
        for bucket, indices in self._indices.items():
            by_rank = reports.get(bucket.order, {bucket.order.rank: own})
            for index in indices if any(by_rank.values()) else ():
                ranks, key = bucket.group.ranks, (*bucket.key, index)
                made = {rank: d[key] for rank in ranks if key in (d := by_rank.get(rank) or {})}
                is_alike = len(made) == len(ranks) and len(set(made.values())) == 1
                if made:
                    sources[bucket][index] = None if is_alike else min(made)
        return sources


@contextmanager
def outside_gathered_parameters(model: object) -> Iterator[None]:
    """Leave the blocks that have some of a `ShardedModel`'s parameters, and then enter them again.

    Their copies would otherwise miss a change to the shards, and undo it on exit.
    """
    blocks = [block for block in _open if any(each.model is model for each in block._indices)]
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


def _find_edits(at_entry: Mapping[Fragment, torch.Tensor]) -> dict[Fragment, int]:
    """A digest of each new value. What no longer fits its shard was cast or cut for an export."""
    kept = [fragment for fragment in at_entry if _fits(fragment.info)]
    before = [at_entry[each] for each in kept]
    both = digests([*before, *(fingerprint(each.info.parameter) for each in kept)])
    triples = zip(kept, both[: len(kept)], both[len(kept) :], strict=True)
    return {fragment: new for fragment, old, new in triples if new != old}


def _fits(info: ParamInfo) -> bool:
    return (info.parameter.shape, info.parameter.dtype) == (info.shape, info.dtype)


def _is_resized(bucket: Bucket) -> bool:
    """Whether it has one parameter from `zero.Init`, and that has another shape or dtype now."""
    info, *others = bucket.plan.infos
    is_alone = bucket.plan.sharding.reshards and bucket.model is None and not others
    return is_alone and not _fits(info)


def _shard_anew(bucket: Bucket, source: int) -> None:
    group, (info,) = bucket.group, bucket.plan.infos
    info.parameter.data = value = info.parameter.data.to(group.device).contiguous()
    group.broadcast(value.view(-1), source)
    offload = bucket.is_offloaded, bucket.store.declared[PARAM].is_pinned
    shard_alone(info.parameter, info.name, group.through_backend(), *offload)


def _write(bucket: Bucket, values: dict[int, torch.Tensor], sources: _Sources) -> None:
    """Put the values into the shards, and let go of each."""
    if not sources:
        return
    group, infos = bucket.group, bucket.plan.infos
    with group.writing_shards(f"GatheredParameters ({infos[min(sources)].name})"):
        for index, source in sources.items():
            flat = infos[index].flatten(values.pop(index)).to(group.device, copy=True)
            if source is not None:
                group.broadcast(flat, source)
            bucket.write(index, infos[index].unflatten(flat))
