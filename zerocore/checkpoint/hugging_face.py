"""What surrounds a Hugging Face model's weights: its config, Trainer's folders, the tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

from torch import nn

from zerocore.checkpoint import files, folder
from zerocore.errors import CheckpointError
from zerocore.log import logger

_TOKENIZER = (
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)
_GENERATION = ("generation_config.json",)


def describe(module: nn.Module) -> dict[str, Any]:
    """The objects with which an export of this model needs no model code."""
    is_wrapped = hasattr(type(module), "get_base_model")
    base: Any = module.get_base_model() if is_wrapped else module  # type: ignore[operator]
    if not hasattr(config := vars(base).get("config"), "to_json_string"):
        return {}
    settings = json.loads(config.to_json_string())  # type: ignore[union-attr]
    if hasattr(type(base), "save_pretrained"):
        settings["architectures"] = [type(base).__name__]
    objects: dict[str, Any] = {} if is_wrapped else {"model_config": json.dumps(settings)}
    if isinstance(adapters := getattr(module, "peft_config", None), dict) and adapters:
        configs = {name: each.to_dict() for name, each in adapters.items()}
        objects["adapters"] = json.dumps({"model": settings, "configs": configs}, default=_plain)
    return objects


def find_save_dir(given: folder.Folder, tag: str | None) -> Path:
    """`given`, or if that is Trainer's `output_dir`, its last checkpoint or the one with `tag`."""
    root = folder.to_read(given)
    steps = {
        int(match[1]): path
        for path in root.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    if files.exists(root / folder.LATEST) or not steps:
        return root
    for _, path in sorted(steps.items(), reverse=True):
        # A kill may have left the last one unfinished.
        if files.exists(path / folder.LATEST) if tag is None else (path / tag).is_dir():
            return path
    if tag is None:
        raise CheckpointError(
            f"None of Trainer's checkpoints in {root} has the engine's state. With "
            "--save_only_model each of them is a model already, and needs no export."
        )
    return root


def copy_tokenizer(sources: list[Path], output: Path) -> None:
    """Copy the tokenizer's and the generation config's files, from the first folder with any."""
    for patterns in (_TOKENIZER, _GENERATION):
        found = next(filter(None, (_read_all(source, patterns) for source in sources)), {})
        there = _read_all(output, patterns)
        if changed := [name for name in there if found and there[name] != found.get(name)]:
            logger.warning(
                "%s differs from the checkpoint's, and stays. To get that one, delete it and "
                "export again.",
                output / changed[0],
            )
            continue
        for name in found.keys() - there.keys():
            files.make_folder((output / name).parent)
            files.write(output / name, found[name])


def _read_all(parent: Path, patterns: tuple[str, ...]) -> dict[Path, bytes]:
    paths = sorted(path for pattern in patterns for path in parent.glob(pattern) if path.is_file())
    return {path.relative_to(parent): files.read(path) or b"" for path in paths}


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
