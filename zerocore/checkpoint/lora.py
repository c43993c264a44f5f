"""Exporting a LoRA run: as an adapter that PEFT loads, or merged into its base model."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerocore.checkpoint import files, model_folder, weights
from zerocore.checkpoint.reader import Reader
from zerocore.checkpoint.weights import OnProgress, SavedTensor
from zerocore.errors import CheckpointError
from zerocore.log import logger

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
#: PEFT keeps each adapter's tensors in a dict of one of these names, under the adapter's own.
_OWNER = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_delta)\.([^.]+)")


@dataclass(frozen=True)
class Adapter:
    """One LoRA adapter of a checkpoint."""

    reader: Reader
    name: str
    config: dict[str, Any]
    model_config: dict[str, Any] | None

    def write(self, output: Path, dtype: torch.dtype | None, progress: OnProgress) -> list[Path]:
        """Write what PEFT's `save_pretrained` would, with all else that was trained."""
        tensors = [
            replace(tensor, names=(self._name_in_file(name),))
            for name, tensor in self._tensors(dtype).items()
            if _owner(name) or tensor.record.group is not None
        ]
        config = {_CONFIG: self.config | {"inference_mode": True}}
        return weights.write_model(self.reader, tensors, output, _WEIGHTS, 2**63, config, progress)

    def merge(
        self, output: Path, base: str | None, dtype: torch.dtype | None, max_shard_size: int | str
    ) -> list[Path]:
        """Have PEFT merge it, in float32 and in host memory, and write a whole model."""
        model_folder.check_has_no_adapter(output)
        limit = weights.shard_bytes(max_shard_size)
        try:
            import peft
        except ImportError:
            raise CheckpointError("--merge needs PEFT: pip install peft.") from None
        tensors = self._tensors(torch.float32)
        # Quantized weights are of no use without the library's own state.
        is_quantized = any(not tensor.dtype.is_floating_point for tensor in _parameters(tensors))
        if is_quantized or "quantization_config" in (self.model_config or {}):
            tensors = {n: t for n, t in tensors.items() if _owner(n) or t.record.group is not None}
        base_model = self._base_model(base, tensors)
        model = peft.get_peft_model(
            base_model, peft.LoraConfig.from_peft_type(**self.config), self.name
        )
        state = model.state_dict()
        with self.reader.keeping_files_open():
            for name, tensor in tensors.items():
                if name not in state or state[name].shape != tensor.shape:
                    raise CheckpointError(
                        f"The base model has no place for {name}, of shape {tuple(tensor.shape)}. "
                        "Name the model that was trained with --base."
                    )
                state[name].copy_(tensor.contiguous())
        merged = model.merge_and_unload().to(dtype or torch.float32)
        identity = json.dumps([self.reader.manifest.generation, self.name, base, str(dtype), limit])

        def write_drafts(drafts: Path) -> None:
            merged.save_pretrained(drafts, max_shard_size=limit)
            if (output / "generation_config.json").exists():
                (drafts / "generation_config.json").unlink(missing_ok=True)

        whole = model_folder.SAFETENSORS
        model_folder.replace_model(output, whole, write_drafts, files.checksum(identity.encode()))
        return sorted(output.glob("model*.safetensors"))

    def _tensors(self, dtype: torch.dtype | None) -> dict[str, SavedTensor]:
        """All but those of other adapters, by their names in a `PeftModel`."""
        return {
            _PREFIX + name.removeprefix(_PREFIX): tensor
            for tensor in weights.saved_tensors(self.reader, dtype, exclude_frozen=False)
            for name in tensor.names
            if _owner(name) in (None, self.name)
        }

    def _name_in_file(self, name: str) -> str:
        name = _OWNER.sub(lambda m: "" if m[1] == "modules_to_save" else f".{m[1]}", name)
        return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")

    def _base_model(self, base: str | None, tensors: dict[str, SavedTensor]) -> nn.Module:
        """With the pretrained weights, unless the checkpoint has all of its own."""
        import transformers

        source = base or self.config.get("base_model_name_or_path")
        try:
            if self.model_config is None:
                config = transformers.AutoConfig.from_pretrained(source)
            else:
                settings = {
                    k: v for k, v in self.model_config.items() if k != "quantization_config"
                }
                config = transformers.AutoConfig.for_model(**settings)
            name = (config.architectures or ["The model's class"])[0]
            if (kind := getattr(transformers, name, None)) is None:
                raise ValueError(f"{name} is not in transformers")
            if self.model_config and any(t.record.group is None for t in _parameters(tensors)):
                return kind(config).float()
            model, found = kind.from_pretrained(
                source,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"Cannot build the base model {source!r}: {str(error).splitlines()[0]}. Name its "
                "folder with --base, or export the adapter and merge it with PEFT."
            ) from None
        trained = {self._name_in_file(name).replace(".base_layer", "") for name in tensors}
        new = [*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]
        if lacking := sorted(name for name in new if _PREFIX + name not in trained):
            raise CheckpointError(
                f"Neither the checkpoint nor {source} has {lacking[0]} in the shape that was "
                "trained. Save the model as it was before the adapter was added, and name its "
                "folder with --base."
            )
        return model


def find_adapter(
    save_dir: Path, tag: str | None, name: str | None, is_needed: bool
) -> Adapter | None:
    """The checkpoint's LoRA adapter of that name, or its first."""
    reader = weights.open_checkpoint(save_dir, tag)
    saved = weights.saved_json(reader, "adapters") or _beside(reader)
    configs = {k: v for k, v in saved["configs"].items() if v.get("peft_type") == "LORA"}
    if not configs and not is_needed:
        return None
    name = name or next(iter(configs), "")
    if name not in configs:
        raise CheckpointError(
            f"{reader.path.parent} has no LoRA adapter{f' named {name!r}' if name else ''}. "
            + (f"It has: {', '.join(configs)}." if configs else "Leave out --merge and --adapter.")
        )
    if others := [each for each in configs if each != name]:
        logger.warning("Exporting the adapter %r. --adapter chooses from: %s.", name, others)
    return Adapter(reader, name, configs[name], saved.get("model"))


def _beside(reader: Reader) -> dict[str, Any]:
    """The config that Trainer has saved, for a checkpoint without one, such as a converted one."""
    names = dict.fromkeys(filter(None, (_owner(r.name) for r in reader.manifest.records)))
    path = reader.path.resolve().parent.parent / _CONFIG
    if len(names) != 1 or (content := files.read(path)) is None:
        return {"configs": {}}
    try:
        return {"configs": {name: dict(json.loads(content)) for name in names}}
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not an adapter's config: {error}.") from None


def _owner(name: str) -> str | None:
    return match[2] if (match := _OWNER.search(name)) else None


def _parameters(tensors: dict[str, SavedTensor]) -> list[SavedTensor]:
    """Those of the base model."""
    return [t for name, t in tensors.items() if t.record.kind == "parameter" and not _owner(name)]
