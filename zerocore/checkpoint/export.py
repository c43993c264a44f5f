"""A checkpoint's weights as ordinary model files. It needs no ranks and no model code."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError
from torch import nn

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


def export(
    checkpoint_dir: Folder,
    output_dir: Folder,
    tag: str | None = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    exclude_frozen_parameters: bool = False,
    safe_serialization: bool = True,
    progress: OnProgress = lambda written, total: None,
) -> list[Path]:
    """Write the model as `from_pretrained` expects it, and return the files with its weights.

    Floating-point tensors become `dtype`, or at least float32. An earlier model in `output_dir`
    is replaced, once all of the new one has been written. All ranks may make this call at once.
    """
    reader, output = _open(checkpoint_dir, tag), folder.to_write(output_dir)
    tensors = _saved_tensors(reader, dtype, exclude_frozen_parameters)
    shards, total = _cut_into_shards(tensors, max_shard_size), sum(t.nbytes for t in tensors)
    whole = model_folder.SAFETENSORS if safe_serialization else model_folder.PICKLE
    names = model_folder.shard_names(whole, len(shards))
    write = _write_safetensors if safe_serialization else _write_pickle
    config = _model_config(reader, dtype or torch.float32)
    if config is not None and not reader.path.resolve().is_relative_to(output.resolve()):
        model_folder.check_has_no_adapter(output)  # One beside the checkpoint is its own.
    layout = [[(t.names, dtype_name(t.dtype)) for t in shard] for shard in shards]
    identity = files.checksum(json.dumps([reader.manifest.generation, names, layout]).encode())

    def write_drafts(drafts: Path) -> None:
        weight_map: dict[str, str] = {}
        for name, shard in zip(names, shards, strict=True):
            with files.durable_file(drafts / name) as file:
                written = write(file, shard, lambda size: progress(size, total))
            weight_map.update(dict.fromkeys(written, name))
        if len(shards) > 1:
            index = {"metadata": {"total_size": total, "id": identity}, "weight_map": weight_map}
            files.write(drafts / model_folder.index_name(whole), _as_json(index))
        if config is not None:
            files.write(drafts / "config.json", _as_json(config))

    with reader.keeping_files_open():
        model_folder.replace_model(output, whole, write_drafts, identity)
    return [output / name for name in names]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The model's `state_dict` on the host. In `lazy_mode`, `.contiguous()` reads each value."""
    state: dict[str, Any] = {}
    reader = _open(checkpoint_dir, tag)
    with reader.keeping_files_open():
        for tensor in _saved_tensors(reader, None, exclude_frozen_parameters):
            state.update(dict.fromkeys(tensor.names, tensor if lazy_mode else tensor.contiguous()))
    return state


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write pytorch_model.bin, or model.safetensors, in shards of at most `max_shard_size`."""
    export(
        checkpoint_dir,
        output_dir,
        tag,
        max_shard_size=2**63 if max_shard_size is None else max_shard_size,
        exclude_frozen_parameters=exclude_frozen_parameters,
        safe_serialization=safe_serialization,
    )


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """Move `model` to the host, give it the checkpoint's weights, and return it."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if unused := model.cpu().load_state_dict(state, strict=False).unexpected_keys:
        logger.warning("The model lacks %d of the saved tensors: %s ...", len(unused), unused[0])
    return model


def _open(checkpoint_dir: Folder, tag: str | None) -> Reader:
    reader = Reader(folder.require_tag(folder.to_read(checkpoint_dir), tag))
    if (parts := reader.manifest.model_parallel_size) > 1:
        raise CheckpointError(
            f"{reader.path.parent} was saved on {parts} model-parallel ranks, and only the model's "
            "own code knows how to join their parts. Use save_16bit_model, which writes each part."
        )
    return reader


def _saved_tensors(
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
            or (record.kind == "buffer" and 0 in (record.owners or [0]))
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


def _cut_into_shards(tensors: list[SavedTensor], max_size: int | str) -> list[list[SavedTensor]]:
    try:
        limit = TypeAdapter(ByteSize).validate_python(max_size)
    except ValidationError:
        raise CheckpointError(f"{max_size!r} is no shard size. Use one like '5GB'.") from None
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


def _model_config(reader: Reader, dtype: torch.dtype) -> dict[str, Any] | None:
    """A Hugging Face model's config, with the export's dtype."""
    for record in reader.manifest.records:
        if (record.kind, record.name) == ("object", "model_config"):
            config = json.loads(reader.read_object(record))
            config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype_name(dtype)
            return config
    return None


def _as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()
