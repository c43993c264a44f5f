"""Turning an engine's state into slices, so that each element reaches each disk once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from zerocore.checkpoint.manifest import Kind, Record, checksum
from zerocore.checkpoint.team import Team
from zerocore.checkpoint.tensors import as_bytes, dtype_name, flatten, is_dense
from zerocore.checkpoint.training_state import (
    TrainingState,
    collect_objects,
    module_state,
    place_in_job,
)
from zerocore.checkpoint.writer import Slice
from zerocore.optim.interface import ShardOptimizer
from zerocore.zero.bucket import Piece
from zerocore.zero.layout import overlap
from zerocore.zero.model import ShardedModel
from zerocore.zero.registry import Entry

STATE_PREFIX = "state."


def capture(
    engine: TrainingState,
    team: Team,
    neighbours: Sequence[int],
    client_state: Any,
    exclude_frozen: bool,
) -> Iterator[Slice]:
    """What this rank is to write. The call is collective; going through its result is not.

    The slices are views of live state, which is to stay as it is until they have been written.
    """
    parts = _Parts(engine, neighbours)
    personal = team.run(lambda: list(parts.personal(client_state)))
    checksums = team.share(lambda: {s.record.key: checksum(as_bytes(s.values)) for s in personal})

    def slices() -> Iterator[Slice]:
        if (optimizer := engine.shard_optimizer) is not None:
            for piece in engine.sharded.pieces():
                yield from parts.trained(piece, optimizer)
        if not exclude_frozen:
            yield from parts.frozen()
        yield from parts.held_gradients()
        yield from parts.distinct(personal, checksums)

    return slices()


def owners_of(entry: Entry, model: ShardedModel) -> tuple[int, ...] | None:
    """The data-parallel ranks that share a local parameter; None for any other."""
    return tuple(map(model.coordinator.ranks.index, entry.ranks)) if entry.is_local else None


def frozen_elements(
    model: ShardedModel,
) -> Iterator[tuple[Entry, slice, torch.Tensor, tuple[int, ...]]]:
    """Each untrained parameter: the range that this rank keeps, its values, and who else does."""
    bucketed: set[Entry] = set()
    for weights in model.weights:
        bucketed.update(weights.entries)
        if not weights.plan.is_trained:
            holders = weights.plan.sharding.refresh_ranks(model.topology.rank)
            for entry, span in zip(weights.entries, weights.plan.spans, strict=True):
                here, elements = overlap(weights.kept_range, span)
                yield entry, elements, weights.kept[here], holders
    for entry in model.entries:
        if entry not in bucketed:
            flat = entry.flatten(entry.parameter.detach().to_dense())
            yield entry, slice(0, entry.numel), flat, entry.ranks


class _Parts:
    """The kinds of state on one rank."""

    def __init__(self, engine: TrainingState, neighbours: Sequence[int]) -> None:
        self._engine = engine
        self._model = engine.sharded
        self._rank = engine.topology.rank
        self._part, self._index = place_in_job(engine.topology)
        self._neighbours = set(neighbours)
        self._in_model = {id(parameter) for parameter in engine.module.parameters()}

    def trained(self, piece: Piece, optimizer: ShardOptimizer) -> Iterator[Slice]:
        entry, record = piece.entry, self._record(piece.entry)
        state, value = optimizer.snapshot(piece), optimizer.exported_master(piece)
        arrays = {"value": value}
        if value is not state.master and not torch.equal(value, state.master):
            arrays["master"] = state.master  # An update is still on its way to these elements.
        arrays.update({STATE_PREFIX + key: flat for key, flat in state.elements.items()})
        if piece.is_used:
            arrays["gradient"] = piece.gradient

        is_sharded = piece.bucket.weights.plan.sharding.state_shards > 1
        for name, flat in arrays.items():
            whole = Slice.of(record, name, entry.numel, piece.elements.start, flat)
            yield whole if is_sharded else self._share_of(whole, entry.ranks)
        if state.shared and self._writers(entry.ranks)[0] == self._rank:
            yield Slice.of_object(record, "shared", state.shared)

    def frozen(self) -> Iterator[Slice]:
        for entry, elements, flat, holders in frozen_elements(self._model):
            whole = Slice.of(self._record(entry), "value", entry.numel, elements.start, flat)
            yield self._share_of(whole, holders)

    def held_gradients(self) -> Iterator[Slice]:
        for entry, flat in self._model.reducer.held_gradients():
            changes = {"kind": "held_gradient", "owners": (self._index,)}
            record = self._record(entry).model_copy(update=changes)
            yield Slice.of(record, "value", entry.numel, 0, flat)

    def personal(self, client_state: Any) -> Iterator[Slice]:
        """The buffers and objects, which may differ from rank to rank."""
        for name, value in module_state(self._model).items():
            yield whole_slice("buffer", name, value, self._part)
        for name, value in {**collect_objects(self._engine), "client_state": client_state}.items():
            yield whole_slice("object", name, value, self._part)

    def distinct(self, personal: list[Slice], checksums: dict[int, Any]) -> Iterator[Slice]:
        """Those of `personal` that no earlier rank on this disk has as well."""
        ranks = self._model.coordinator.ranks
        for each in personal:
            key = each.record.key
            holders = [r for r in ranks if checksums[r].get(key) == checksums[self._rank][key]]
            if self._writers(holders)[0] == self._rank:
                owners = tuple(map(ranks.index, holders)) if len(holders) < len(ranks) else None
                yield replace(each, record=each.record.model_copy(update={"owners": owners}))

    def _record(self, entry: Entry) -> Record:
        return Record(
            kind="parameter",
            name=entry.name,
            aliases=entry.aliases,
            part=self._part,
            owners=owners_of(entry, self._model),
            shape=tuple(entry.shape),
            dtype=dtype_name(entry.dtype),
            group=entry.group_index,
            in_model=id(entry.parameter) in self._in_model,
        )

    def _writers(self, holders: Sequence[int]) -> list[int]:
        return [rank for rank in holders if rank in self._neighbours]

    def _share_of(self, whole: Slice, holders: Sequence[int]) -> Slice:
        """This rank's part of elements that all of `holders` have."""
        writers, length = self._writers(holders), len(whole.values)
        index = writers.index(self._rank)
        return whole.cut(length * index // len(writers), length * (index + 1) // len(writers))


def whole_slice(kind: Kind, name: str, value: Any, part: int = 0) -> Slice:
    """All of a buffer or an object."""
    if kind == "object" or not is_dense(value):
        return Slice.of_object(Record(kind=kind, name=name, part=part), "value", value)
    shape, flat = tuple(value.shape), flatten(value)
    record = Record(kind=kind, name=name, part=part, shape=shape, dtype=dtype_name(value.dtype))
    return Slice.of(record, "value", len(flat), 0, flat)
