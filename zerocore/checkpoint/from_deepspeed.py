"""Converting a checkpoint that DeepSpeed wrote, without DeepSpeed and without running its code."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zerocore.checkpoint import folder, objects, pickles
from zerocore.checkpoint.capture import STATE_PREFIX, whole_slice
from zerocore.checkpoint.commit import Destination, commit
from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.manifest import Record
from zerocore.checkpoint.progress import Progress
from zerocore.checkpoint.tensors import dtype_name, is_dense
from zerocore.checkpoint.writer import Slice
from zerocore.comm.control import Control
from zerocore.errors import CheckpointError
from zerocore.log import logger
from zerocore.zero.layout import overlap

# DeepSpeed's own keys in a model file. Any other is the script's `client_state`.
_ENGINE_KEYS = {
    "buffer_names", "checkpoint_parallel_dimensions", "csr_tensor_module_names", "data_sampler",
    "dp_world_size", "ds_config", "ds_version", "frozen_param_fragments", "frozen_param_shapes",
    "global_samples", "global_steps", "lr_scheduler", "module", "mp_world_size", "optimizer",
    "param_shapes", "random_ltd", "shared_params", "skipped_steps", "sparse_tensor_module_names",
    "universal_checkpoint_info",
}  # fmt: skip
_MODEL_FILE = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_00_model_states\.pt")


def convert(
    source: Folder,
    output: Folder,
    tag: str | None = None,
    progress: Callable[[int], None] = lambda written: None,
) -> Path:
    """Write `source`'s checkpoint under the same tag in `output`, and return the tag's folder."""
    found, root = folder.require_tag(folder.to_read(source), tag), folder.to_write(output)
    if not folder.deepspeed_files(found):
        raise CheckpointError(f"{found} is a zerocore checkpoint already. Load it as it is.")

    def slices() -> Iterator[Slice]:
        try:
            for each in _DeepSpeedCheckpoint(found).slices():
                yield each
                progress(each.values.nbytes)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{found} is not laid out as DeepSpeed's ZeRO checkpoints are ({error!r:.200}). "
                "Load it with a current DeepSpeed and save it again."
            ) from error

    destination = Destination(root.absolute(), found.resolve().name)
    commit(Control("convert", error=CheckpointError), destination, slices())
    return destination.folder


class _Fragment(NamedTuple):
    """Where one rank has a run of a parameter's elements."""

    rank: int
    offset: int  # In that rank's flat partition.
    numel: int


class _DeepSpeedCheckpoint:
    """The files of one tag, mapped into memory."""

    def __init__(self, tag: Path) -> None:
        paths = folder.deepspeed_files(tag)
        if other := [path.name for path in paths if not _MODEL_FILE.fullmatch(path.name)]:
            raise CheckpointError(
                f"{tag} has {other[0]}, so its model was split by tensor, pipeline or expert "
                "parallelism. Only data-parallel checkpoints can be converted."
            )
        self._model = model = pickles.load(paths[0])
        self._stage = int(model["ds_config"].get("zero_optimization", {}).get("stage", 0))
        self._buffer_names = set(model["buffer_names"])
        self._aliases = defaultdict(list)
        for alias, original in model["shared_params"].items():
            self._aliases[original].append(alias)
        ranks = range(model["dp_world_size"] if self._stage else 0)
        prefix = "bf16_" if any(tag.glob("bf16_*_optim_states.pt")) else ""
        self._optimizers = [
            pickles.load(tag / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")[
                "optimizer_state_dict"
            ]
            for rank in ranks
        ]
        self._rank_models = [
            pickles.load(tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
            for rank in (ranks if self._stage == 3 else ())
        ]
        if not self._stage:
            logger.warning("%s is of stage 0, so its optimizer state is left behind.", tag)

    def slices(self) -> Iterator[Slice]:
        trained, cut = set(), self._cut_by_tensor if self._stage == 3 else self._cut_by_group
        for index, shapes in enumerate(self._model["param_shapes"] if self._stage else ()):
            trained.update(shapes)
            for name, fragments in zip(shapes, cut(index, shapes), strict=True):
                yield from self._trained(name, shapes[name], index, fragments)
        for name, value in self._model["module"].items():
            if name not in trained and name not in self._model["shared_params"]:
                yield from self._untrained(name, value)
        yield from self._objects()

    def _masters(self, rank: int) -> list[torch.Tensor]:
        key = "fp32_flat_groups" if self._stage == 3 else "single_partition_of_fp32_groups"
        return self._optimizers[rank][key]

    def _inner(self, rank: int) -> dict[str, Any]:
        """The `state_dict` of the optimizer that ZeRO wrapped, over the flat partitions."""
        key = "optimizer_state_dict" if self._stage == 3 else "base_optimizer_state"
        return self._optimizers[rank][key]

    def _cut_by_tensor(self, index: int, shapes: dict[str, Any]) -> Iterator[list[_Fragment]]:
        """Stage 3 gives each rank an equal, padded part of each parameter."""
        ranks, offset = range(len(self._optimizers)), 0
        for shape in shapes.values():
            length = -(-shape.numel() // len(ranks))
            yield [
                _Fragment(r, offset, len(range(shape.numel())[r * length :][:length]))
                for r in ranks
            ]
            offset += length

    def _cut_by_group(self, index: int, shapes: dict[str, Any]) -> Iterator[list[_Fragment]]:
        """Stages 1 and 2 cut a group's flat buffer.

        The `param_slice_mappings` that they save are wrong under `round_robin_gradients`.
        """
        sizes = [len(self._masters(rank)[index]) for rank in range(len(self._optimizers))]
        partitions = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        paddings, start = self._optimizers[0].get("param_alignment_paddings"), 0
        for position, shape in enumerate(shapes.values()):
            span = range(start, start + shape.numel())
            parts = [overlap(partition, span)[0] for partition in partitions]
            yield [_Fragment(r, part.start, part.stop - part.start) for r, part in enumerate(parts)]
            start = span.stop + (paddings[index][position] if paddings else 0)

    def _trained(
        self, name: str, shape: torch.Size, index: int, fragments: list[_Fragment]
    ) -> Iterator[Slice]:
        groups = self._inner(0)["param_groups"]
        group, key = [(g, key) for g, each in enumerate(groups) for key in each["params"]][index]
        record, start = self._record(name, shape, group), 0
        shared = {"step": groups[group]["step"]} if "step" in groups[group] else {}
        for rank, offset, numel in fragments:
            arrays = {"value": self._masters(rank)[index]}
            for label, value in self._inner(rank)["state"].get(key, {}).items():
                if torch.is_tensor(value) and value.ndim and label != "step":
                    arrays[STATE_PREFIX + label] = value
                else:
                    shared[label] = value
            for label, flat in arrays.items():
                yield Slice.of(record, label, shape.numel(), start, flat[offset : offset + numel])
            start += numel
        if shared and len(arrays) > 1:
            yield Slice.of_object(record, "shared", shared)

    def _untrained(self, name: str, value: Any) -> Iterator[Slice]:
        is_extra_state = name.rpartition(".")[2] == "_extra_state"
        if name in self._buffer_names or is_extra_state or not is_dense(value):
            yield whole_slice("buffer", name, value)
            return
        shape, parts, start = value.shape, [value], 0
        if self._stage == 3:
            if name not in (self._model["frozen_param_shapes"] or {}):
                raise CheckpointError(
                    f"DeepSpeed saved no value for {name}, which was neither frozen nor given to "
                    "the optimizer. Freeze it, and save again."
                )
            shape = self._model["frozen_param_shapes"][name]
            parts = [model["frozen_param_fragments"][name] for model in self._rank_models]
        record = self._record(name, shape, None)
        for part in parts:
            flat = part.reshape(-1)[: shape.numel() - start]  # Without the padding.
            yield Slice.of(record, "value", shape.numel(), start, flat)
            start += len(flat)

    def _record(self, name: str, shape: torch.Size, group: int | None) -> Record:
        return Record(
            kind="parameter",
            name=name,
            aliases=tuple(self._aliases[name]),
            shape=tuple(shape),
            dtype=dtype_name(self._model["module"][name].dtype),
            group=group,
        )

    def _objects(self) -> Iterator[Slice]:
        model = self._model
        progress = Progress(model["global_steps"], model["global_samples"], model["skipped_steps"])
        if self._optimizers:
            if getattr(scaler := self._optimizers[0].get("loss_scaler"), "dynamic", False):
                progress.loss_scaler = _loss_scaler_state(scaler)
            groups = [
                {key: value for key, value in group.items() if key not in ("params", "step")}
                for group in self._inner(0)["param_groups"]
            ]
            yield whole_slice("object", "optimizer", {"kind": None, "groups": groups, "shared": {}})
        yield whole_slice("object", "progress", asdict(progress))
        if model["lr_scheduler"] is not None and _is_data(model["lr_scheduler"], "The scheduler"):
            yield whole_slice("object", "scheduler", {"kind": None, "state": model["lr_scheduler"]})
        client_state = {
            key: value
            for key, value in model.items()
            if key not in _ENGINE_KEYS and _is_data(value, f"client_state[{key!r}]")
        }
        yield whole_slice("object", "client_state", client_state)


def _loss_scaler_state(scaler: Any) -> dict[str, Any]:
    return {
        "scale": float(scaler.cur_scale),
        "overflows_left": scaler.cur_hysteresis,
        "clean_steps": scaler.cur_iter - scaler.last_overflow_iter - 1,
    }


def _is_data(value: Any, name: str) -> bool:
    try:
        objects.encode(value, name)
    except CheckpointError:
        logger.warning("%s is left behind: only running pickled code could rebuild it.", name)
        return False
    return True
