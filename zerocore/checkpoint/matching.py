"""Finding the records that belong to this rank's parameters, buffers and objects."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from zerocore.checkpoint.capture import owners_of
from zerocore.checkpoint.manifest import Kind, Record
from zerocore.checkpoint.parts import PartOf
from zerocore.checkpoint.progress import model_sizes, module_state, place_in_job
from zerocore.checkpoint.reader import Reader
from zerocore.errors import CheckpointError
from zerocore.log import is_first_rank, logger
from zerocore.zero.model import ShardedModel
from zerocore.zero.params import ParamInfo

_MOST_NAMES = 5


class Matching:
    """The checkpoint as one rank sees it."""

    def __init__(self, reader: Reader, model: ShardedModel) -> None:
        manifest, self._where, self._model = reader.manifest, reader.path.parent, model
        parts, tensor_size = model_sizes(model.mesh)
        if manifest.model_parallel_size != parts:
            raise CheckpointError(
                f"{self._where} was saved on {manifest.model_parallel_size} model-parallel ranks, "
                f"and this job has {parts}. An mpu's model-parallel size cannot change."
            )
        self._saved_size = manifest.data_parallel_size
        sizes = self._saved_size, manifest.tensor_parallel_size
        self.is_same_size = sizes == (len(model.mesh.shard), tensor_size)
        part, index = place_in_job(model.mesh)
        parameters_part = 0 if model.mesh.splits_layers else part
        part, index = (part, index) if self.is_same_size else (parameters_part, 0)
        self.records = [
            record
            for record in manifest.records
            if record.part == (parameters_part if record.kind == "parameter" else part)
            and (record.owners is None or index in record.owners)
        ]
        self._by_name = {
            (record.kind, name): record
            for record in self.records
            for name in (record.name, *record.aliases)
        }
        self.parameters: dict[ParamInfo, Record] = {}
        self.buffers: dict[str, Record] = {}

    def find(self, kind: Kind, *names: str) -> Record | None:
        """The record of the first of `names` that has one."""
        return next((self._by_name[kind, n] for n in names if (kind, n) in self._by_name), None)

    def find_parameter(self, info: ParamInfo) -> Record | None:
        """A frozen parameter that came after `initialize` was saved as a buffer."""
        names = info.name, *info.aliases
        record = self.find("parameter", *names) or self.find("buffer", *names)
        if record and info.split and record.shape == info.split.shape:
            return PartOf.of(record, info.split)
        return record

    def frozen_with_state(self) -> set[int]:
        """The ids of parameters that the optimizer has, frozen, and that had been updated."""
        listed = {id(p) for group in self._model.param_groups for p in group["params"]}
        frozen = (i for i in self._model.infos if not i.is_trained and id(i.parameter) in listed)
        records = {id(info.parameter): self.find_parameter(info) for info in frozen}
        return {key for key, record in records.items() if record and record.has_state}

    def match_model(self, strict: bool) -> None:
        """Fill `parameters` and `buffers`, or raise if the checkpoint is of another model."""
        missing: list[str] = []
        untrained: list[str] = []  # Missing too, but expected to be after a partial save.
        for info in self._model.infos:
            record = self.find_parameter(info)
            if record is None:
                (missing if info.is_trained else untrained).append(info.name)
            elif not self._has_same_owners(info, record):
                if strict:
                    raise self._misplaced(info, record)
                missing.append(info.name)
            else:
                self._check_shape(
                    record, info.shape if type(record) is PartOf else (info.split or info).shape
                )
                self.parameters[info] = record
        for name, value in module_state(self._model).items():
            if (record := self.find("buffer", name) or self.find("parameter", name)) is None:
                missing.append(name)
            else:
                self._check_shape(record, value.shape if torch.is_tensor(value) else None)
                self.buffers[name] = record

        used = {record.key for record in (*self.parameters.values(), *self.buffers.values())}
        unused = [
            record.name
            for record in self.records
            if record.kind in ("parameter", "buffer") and record.in_model and record.key not in used
        ]
        if strict and (missing or untrained or unused):
            raise CheckpointError(
                f"{self._differences(missing + untrained, unused)} Pass load_module_strict=False "
                "to load what matches, as after a save with exclude_frozen_parameters."
            )
        if unused and not used:
            raise CheckpointError(
                f"{self._differences(missing + untrained, unused)} No name matches."
            )
        if (missing or unused) and is_first_rank():
            logger.warning(self._differences(missing, unused))

    def match_alike(self) -> None:
        """Fill `parameters` with those that agree in name, shape and owners."""
        for info in self._model.infos:
            record = self.find_parameter(info)
            if record and record.shape == info.shape and self._has_same_owners(info, record):
                self.parameters[info] = record

    def match_groups(self, groups: Sequence[Any], saved: Sequence[Any]) -> dict[int, int]:
        """For each parameter group, the saved group that its parameters were in."""
        sources: dict[int, Record] = {}
        for info, record in self.parameters.items():
            if info.group_index is not None and record.group is not None:
                first = sources.setdefault(info.group_index, record)
                if first.group != record.group:
                    raise CheckpointError(
                        f"{first.name} and {record.name} share a parameter group, but had "
                        f"different ones in {self._where}. Group them as they were, or pass "
                        "load_optimizer_states=False."
                    )
        by_position = {i: i for i in range(len(groups)) if len(groups) == len(saved)}
        return by_position | {index: record.group or 0 for index, record in sources.items()}

    def _has_same_owners(self, info: ParamInfo, record: Record) -> bool:
        owners = owners_of(info, self._model)
        return owners == record.owners and (owners is None or self.is_same_size)

    def _misplaced(self, info: ParamInfo, record: Record) -> CheckpointError:
        was = _placement(record.owners, self._saved_size)
        now = _placement(owners_of(info, self._model), len(self._model.mesh.shard))
        return CheckpointError(
            f"{info.name} was {was} in {self._where}, and is now {now}. Local parameters cannot "
            "be resharded. Use the same ranks and marks, or pass load_module_strict=False to "
            "leave them out."
        )

    def _check_shape(self, record: Record, shape: torch.Size | None) -> None:
        if record.shape is not None and shape is not None and record.shape != shape:
            raise CheckpointError(
                f"{record.name} has shape {list(record.shape)} in {self._where}, and "
                f"{list(shape)} in the model. Build the model as it was saved."
            )

    def _differences(self, missing: list[str], unused: list[str]) -> str:
        sentences = [f"{self._where} does not fit the model."]
        if missing:
            sentences.append(f"The checkpoint lacks {some_of(missing)}.")
        if unused:
            sentences.append(f"The model lacks {some_of(unused)}.")
        return " ".join(sentences)


def some_of(names: Collection[str]) -> str:
    """The first few names, and how many more there are."""
    more = len(names) - _MOST_NAMES
    return ", ".join(list(names)[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _placement(owners: tuple[int, ...] | None, size: int) -> str:
    return "shared by all ranks" if owners is None else f"local to ranks {list(owners)} of {size}"
