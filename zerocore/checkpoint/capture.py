"""Turning an engine's state into slices, so that each element reaches each disk once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from zerocore.checkpoint.files import checksum
from zerocore.checkpoint.manifest import Kind, Record
from zerocore.checkpoint.parts import parts_of
from zerocore.checkpoint.progress import (
    collect_objects,
    module_state,
    place_in_job,
)
from zerocore.checkpoint.tensors import LazyMaster, as_bytes, dtype_name, flatten, is_dense
from zerocore.checkpoint.writer import Slice
from zerocore.comm.control import Control
from zerocore.op_builder import SplitMaster
from zerocore.train_state import TrainState
from zerocore.zero.fingerprint import digests, fingerprint
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.params import Fragment, ParamInfo

STATE_PREFIX = "state."


def capture(
    run: TrainState,
    control: Control,
    neighbours: Sequence[int],
    client_state: Any,
    exclude_frozen: bool,
    last_update: dict[str, Any] | None = None,
) -> Iterator[Slice]:
    """What this rank is to write. The call is collective; going through its result is not.

    The slices are views of live state, which is to stay as it is until they have been written.
    With the position at the `last_update`, the open window is left out.
    """
    parts = _Parts(run, neighbours, last_update)
    personal = control.run(lambda: list(parts.personal(client_state)))
    checksums = control.run_and_gather(
        lambda: {s.record.key: checksum(as_bytes(s.values)) for s in personal}
    )

    may_mix = exclude_frozen or _are_frozen_alike(run.model, control)

    def slices() -> Iterator[Slice]:
        if (optimizer := run.optimizer) is not None:
            for fragment in run.model.fragments():
                yield from parts.trained(fragment, optimizer)
        if not exclude_frozen:
            yield from parts.frozen(may_mix)
        if last_update is None:
            yield from parts.local_sums()
        yield from parts.distinct(personal, checksums)

    return slices()


def owners_of(info: ParamInfo, model: ShardedModel) -> tuple[int, ...] | None:
    """The data-parallel ranks that share a local parameter; None for any other."""
    return (
        tuple(map(model.mesh.shard.index, info.placement.ranks))
        if info.placement.is_local
        else None
    )


def frozen_elements(
    model: ShardedModel,
) -> Iterator[tuple[ParamInfo, slice, torch.Tensor, tuple[int, ...]]]:
    """Each untrained parameter: the range in this rank's shard, its values, and who else has it."""
    bucketed: set[ParamInfo] = set()
    for bucket in model.buckets:
        bucketed.update(bucket.plan.infos)
        if not bucket.plan.is_trained:
            sharding = bucket.plan.sharding
            holders = sharding.holders(model.mesh.rank, sharding.param_shards)
            for index, info in enumerate(bucket.plan.infos):
                yield info, *bucket.param_shard_of(index), holders
    for info in model.infos:
        if info not in bucketed:
            flat = info.flatten(info.parameter.detach().to_dense())
            yield info, slice(0, info.numel), flat, info.placement.ranks


def _are_frozen_alike(model: ShardedModel, control: Control) -> bool:
    """Whether the ranks' copies of frozen weights are equal, so that each may write a part."""
    whole = (flat for _, _, flat, holders in frozen_elements(model) if holders == model.mesh.shard)
    own = control.run(lambda: hash(tuple(digests(list(map(fingerprint, whole))))))
    return len(set(model.order.all_gather_number(control.call, own % 2**52))) == 1


class _Parts:
    """The kinds of state on one rank."""

    def __init__(
        self, run: TrainState, neighbours: Sequence[int], last_update: dict[str, Any] | None
    ) -> None:
        self._run, self._last_update = run, last_update
        self._model = run.model
        self._rank = run.mesh.rank
        self._part, self._index = place_in_job(run.mesh)
        self._neighbours = set(neighbours)
        # Of the tensor-parallel ranks on a disk, the first writes what they all have.
        self._is_first_part = not run.mesh.splits_layers or (
            self._writers(run.mesh.model)[0] == self._rank
        )
        self._in_model = {id(parameter) for parameter in run.model.module.parameters()}

    def trained(self, fragment: Fragment, optimizer: ShardOptimizer) -> Iterator[Slice]:
        info, record = fragment.info, self._record(fragment.info)
        if not (info.split or self._is_first_part):
            return
        state = optimizer.snapshot(fragment)
        if isinstance(master := state.stored_master, SplitMaster):
            master = cast(torch.Tensor, LazyMaster(master))
        flushed = optimizer.flushed_master(fragment)
        arrays = {"value": master if flushed is None else flushed}
        if flushed is not None and not torch.equal(flushed, master):
            arrays["master"] = master  # An update is still on its way to these elements.
        if fragment.is_used and self._last_update is None:
            arrays["gradient"] = fragment.grad

        sharding = fragment.bucket.plan.sharding
        holders = sharding.holders(self._rank, sharding.optimizer_shards)
        runs = [(name, fragment.elements, flat) for name, flat in arrays.items()]
        if (here := optimizer.state_range(fragment)) is not None:
            runs += [(STATE_PREFIX + key, here, flat) for key, flat in state.elements.items()]
        for name, elements, flat in runs:
            whole = _slice_of(info, record, name, elements, flat)
            yield whole if len(holders) == 1 else self._share_of(whole, holders)
        owner = optimizer.owner_of(fragment)
        writer = self._writers(info.placement.ranks)[0] if owner is None else owner
        if state.shared and writer == self._rank and self._is_first_part:
            yield Slice.of_object(record, "shared", state.shared)

    def frozen(self, may_mix: bool) -> Iterator[Slice]:
        for info, elements, flat, holders in frozen_elements(self._model):
            if not (info.split or self._is_first_part):
                continue
            whole = _slice_of(info, self._record(info), "value", elements, flat)
            if may_mix:
                yield self._share_of(whole, holders)
            elif self._writers(holders)[0] == self._rank:
                yield whole

    def local_sums(self) -> Iterator[Slice]:
        buckets = self._model.trained_buckets
        for info, flat in (each for bucket in buckets for each in bucket.local_grads.summed()):
            own = {"part": self._part, "owners": (self._index,), "shape": tuple(info.shape)}
            changes = {"kind": "held_gradient", "parts": None, **own}
            record = self._record(info).model_copy(update=changes)
            yield Slice.of(record, "value", info.numel, 0, flat)

    def personal(self, client_state: Any) -> Iterator[Slice]:
        """The buffers and objects, which may differ from rank to rank."""
        for name, value in module_state(self._model).items():
            yield whole_slice("buffer", name, value, self._part)
        objects = collect_objects(self._run, self._last_update)
        for name, value in {**objects, "client_state": client_state}.items():
            yield whole_slice("object", name, value, self._part)

    def distinct(self, personal: list[Slice], checksums: dict[int, Any]) -> Iterator[Slice]:
        """Those of `personal` that no earlier rank on this disk has as well."""
        ranks = self._model.mesh.shard
        for each in personal:
            key = each.record.key
            holders = [r for r in ranks if checksums[r].get(key) == checksums[self._rank][key]]
            if self._writers(holders)[0] == self._rank:
                owners = tuple(map(ranks.index, holders)) if len(holders) < len(ranks) else None
                yield replace(each, record=each.record.model_copy(update={"owners": owners}))

    def _record(self, info: ParamInfo) -> Record:
        return Record(
            kind="parameter",
            name=info.name,
            aliases=info.aliases,
            part=0 if self._run.mesh.splits_layers else self._part,
            owners=owners_of(info, self._model),
            shape=tuple((info.split or info).shape),
            parts=parts_of(info.split) if info.split else None,
            dtype=dtype_name(info.dtype),
            group=info.group_index,
            in_model=id(info.parameter) in self._in_model,
        )

    def _writers(self, holders: Sequence[int]) -> list[int]:
        return [rank for rank in holders if rank in self._neighbours]

    def _share_of(self, whole: Slice, holders: Sequence[int]) -> Slice:
        """This rank's part of elements that all of `holders` have."""
        writers, length = self._writers(holders), len(whole.values)
        index = writers.index(self._rank)
        return whole.cut(length * index // len(writers), length * (index + 1) // len(writers))


def _slice_of(info: ParamInfo, record: Record, array: str, own: slice, flat: torch.Tensor) -> Slice:
    """Some elements of a parameter, placed behind those of the earlier tensor-parallel ranks."""
    if (split := info.split) is None:
        return Slice.of(record, array, info.numel, own.start, flat)
    numel = split.shape.numel() * (1 + info.dtype.is_complex)
    before = numel * sum(split.sizes[: split.index]) // sum(split.sizes)
    return Slice.of(record, array, numel, before + own.start, flat)


def whole_slice(kind: Kind, name: str, value: Any, part: int = 0) -> Slice:
    """All of a buffer or an object."""
    if kind == "object" or not is_dense(value):
        return Slice.of_object(Record(kind=kind, name=name, part=part), "value", value)
    shape, flat = tuple(value.shape), flatten(value)
    record = Record(kind=kind, name=name, part=part, shape=shape, dtype=dtype_name(value.dtype))
    return Slice.of(record, "value", len(flat), 0, flat)
