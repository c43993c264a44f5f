"""A checkpoint's weights, read lazily and streamed into a model's files."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from zerocore.checkpoint import files, folder, model_folder
from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.manifest import Record
from zerocore.checkpoint.reader import Reader
from zerocore.checkpoint.tensors import CODES, DTYPES, as_bytes, dtype_name, safetensors_header
from zerocore.errors import CheckpointError
from zerocore.log import logger

#: Told how many more bytes have been written, and how many there are in all.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class SavedTensor:
    """A weight or a buffer that is still on the disk."""

    reader: Reader
    record: Record
    names: tuple[str, ...]  # Several if it is tied.
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def contiguous(self) -> torch.Tensor:
        """Read it. The name is the one that DeepSpeed's lazy tensors have."""
        return self.reader.read_value(self.record).to(self.dtype)


def open_checkpoint(checkpoint_dir: Folder, tag: str | None) -> Reader:
    """A checkpoint whose weights are whole."""
    reader = Reader(folder.require_tag(folder.to_read(checkpoint_dir), tag))
    if (parts := reader.manifest.model_parallel_size) > 1:
        raise CheckpointError(
            f"{reader.path.parent} was saved on {parts} model-parallel ranks, and only the model's "
            "own code knows how to join their parts. Use save_16bit_model, which writes each part."
        )
    return reader


def saved_tensors(
    reader: Reader, dtype: torch.dtype | None, exclude_frozen: bool
) -> list[SavedTensor]:
    """The parameters, and the first rank's buffers."""
    records = [
        record
        for record in reader.manifest.records
        if record.in_model
        and record.shape is not None
        and (
            (record.kind == "parameter" and not (exclude_frozen and record.group is None))
            or (record.kind == "buffer" and not record.part and 0 in (record.owners or [0]))
        )
    ]
    copies = Counter(record.name for record in records)
    if local := [name for name, count in copies.items() if count > 1]:
        logger.warning(
            "%d parameters, such as %s, are local to ranks. The first rank's copy keeps the name, "
            "and rank N's gets the ending .rankN.",
            len(local),
            local[0],
        )
    tensors = []
    for record in records:
        ending = f".rank{record.owners[0]}" if record.owners and record.owners[0] else ""
        ending = ending if copies[record.name] > 1 else ""
        names = tuple(name + ending for name in (record.name, *record.aliases))
        own = DTYPES[str(record.dtype)]
        if own.is_floating_point and own.itemsize > 1:  # Eight bits mean that it is quantized.
            own = dtype or torch.promote_types(own, torch.float32)
        tensors.append(SavedTensor(reader, record, names, torch.Size(record.shape or ()), own))
    return sorted(tensors, key=lambda tensor: tensor.names)


def saved_json(reader: Reader, name: str) -> Any:
    """An object that was saved as JSON text, or None."""
    for record in reader.manifest.records:
        if (record.kind, record.name) == ("object", name):
            return json.loads(reader.read_object(record))
    return None


def shard_bytes(max_size: int | str) -> int:
    """A size such as "5GB", in bytes."""
    try:
        return int(TypeAdapter(ByteSize).validate_python(max_size))
    except ValidationError:
        raise CheckpointError(f"{max_size!r} is no shard size. Use one like '5GB'.") from None


def write_model(
    reader: Reader,
    tensors: list[SavedTensor],
    output: Path,
    whole: str,
    max_shard_size: int | str,
    json_files: dict[str, Any],
    progress: OnProgress,
) -> list[Path]:
    """Replace the model in `output` that would be named `whole` as one file."""
    shards = _cut_into_shards(tensors, shard_bytes(max_shard_size))
    names, total = model_folder.shard_names(whole, len(shards)), sum(t.nbytes for t in tensors)
    write = _write_pickle if whole == model_folder.PICKLE else _write_safetensors
    layout = [[(t.names, dtype_name(t.dtype)) for t in shard] for shard in shards]
    identity = files.checksum(json.dumps([reader.manifest.generation, names, layout]).encode())

    def write_drafts(drafts: Path) -> None:
        weight_map: dict[str, str] = {}
        for name, shard in zip(names, shards, strict=True):
            with files.durable_file(drafts / name) as file:
                written = write(file, shard, lambda size: progress(size, total))
            weight_map.update(dict.fromkeys(written, name))
        index = {"metadata": {"total_size": total, "id": identity}, "weight_map": weight_map}
        indexes = {model_folder.index_name(whole): index} if len(shards) > 1 else {}
        for name, content in (indexes | json_files).items():
            files.write(drafts / name, json.dumps(content, indent=2).encode())

    with reader.keeping_files_open():
        model_folder.replace_model(output, whole, write_drafts, identity)
    return [output / name for name in names]


def _cut_into_shards(tensors: list[SavedTensor], limit: int) -> list[list[SavedTensor]]:
    shards: list[list[SavedTensor]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.nbytes
    return shards


def _write_safetensors(
    file: BinaryIO, shard: list[SavedTensor], advance: Callable[[int], None]
) -> list[str]:
    """Stream the tensors. The metadata maps a tied one's other names to the one that is stored."""
    shard = sorted(shard, key=lambda tensor: -tensor.dtype.itemsize)  # Which aligns them all.
    if foreign := next((tensor for tensor in shard if tensor.dtype not in CODES), None):
        raise CheckpointError(
            f"{foreign.names[0]} is {foreign.dtype}, which safetensors cannot hold. Use "
            "convert_zero_checkpoint_to_fp32_state_dict, which writes torch files."
        )
    layout = {tensor.names[0]: (tensor.dtype, tensor.shape) for tensor in shard}
    ties = {alias: tensor.names[0] for tensor in shard for alias in tensor.names[1:]}
    file.write(safetensors_header(layout, ties))
    for tensor in shard:
        for _, values in tensor.reader.runs(tensor.record):
            advance(file.write(as_bytes(values.to(tensor.dtype.to_real()))))
    return list(layout)


def _write_pickle(
    file: BinaryIO, shard: list[SavedTensor], advance: Callable[[int], None]
) -> list[str]:
    state = {}
    for tensor in shard:
        state.update(dict.fromkeys(tensor.names, tensor.contiguous()))
        advance(tensor.nbytes)
    files.write_pickle(state, file)
    return list(state)
