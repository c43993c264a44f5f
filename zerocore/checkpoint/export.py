"""A checkpoint's weights as ordinary model files. It needs no ranks and no model code."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerocore.checkpoint import folder, model_folder
from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.tensors import dtype_name
from zerocore.checkpoint.weights import (
    OnProgress,
    open_checkpoint,
    saved_json,
    saved_tensors,
    write_model,
)
from zerocore.log import logger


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
    reader, output = open_checkpoint(checkpoint_dir, tag), folder.to_write(output_dir)
    tensors = saved_tensors(reader, dtype, exclude_frozen_parameters)
    whole = model_folder.SAFETENSORS if safe_serialization else model_folder.PICKLE
    json_files = {}
    if (config := saved_json(reader, "model_config")) is not None:
        key = "torch_dtype" if "torch_dtype" in config else "dtype"
        json_files["config.json"] = config | {key: dtype_name(dtype or torch.float32)}
        if not reader.path.resolve().is_relative_to(output.resolve()):
            model_folder.check_has_no_adapter(output)  # One beside the checkpoint is its own.
    return write_model(reader, tensors, output, whole, max_shard_size, json_files, progress)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The model's `state_dict` on the host. In `lazy_mode`, `.contiguous()` reads each value."""
    state: dict[str, Any] = {}
    reader = open_checkpoint(checkpoint_dir, tag)
    with reader.keeping_files_open():
        for tensor in saved_tensors(reader, None, exclude_frozen_parameters):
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
