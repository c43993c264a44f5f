"""The model and the batch that a plan is about, without their elements."""

import copy
import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from zerocore.errors import UsageError
from zerocore.zero.stage3.sharded_param import full_shape

ModelSource = str | Path | nn.Module | Callable[[], nn.Module]
#: One sample's shape, as (3, 224, 224), 512 or "3x224x224:float16"; or an example batch.
InputSource = Sequence[int] | int | str | torch.Tensor

_INTEGER_NAMES = re.compile(r"(ids|idx|tokens|labels?|targets?|mask|positions)$")


@dataclass(frozen=True)
class Input:
    """One argument of forward, for a single sample."""

    name: str | None  # None if it is positional.
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None: that of the weights.


def load_model(source: ModelSource, attention: str | None = None) -> nn.Module:
    """The model itself, or one built on the meta device from a factory or a Hugging Face config."""
    if isinstance(source, str | Path) and (Path(source).exists() or ":" not in str(source)):
        return _build_hugging_face(str(source), attention)
    if attention is not None:
        raise UsageError("`attention` is for Hugging Face names and folders. Set it in the model.")
    if isinstance(source, nn.Module):
        return source
    factory = _import_factory(str(source)) if isinstance(source, str | Path) else source
    model = _build_without_weights(factory) if callable(factory) else factory
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"{source} gives a {type(model).__name__}. Name a function that takes no arguments and "
            "returns a torch.nn.Module."
        )
    return model


def read_inputs(
    given: Mapping[str, InputSource] | Sequence[Any], model: nn.Module
) -> tuple[Input, ...]:
    """Keyword arguments from a mapping, or positional ones and "name=shape" texts from a list."""
    if isinstance(given, Mapping):
        return tuple(_read_input(name, source, model) for name, source in given.items())
    if isinstance(given, str | torch.Tensor | int) or any(isinstance(each, int) for each in given):
        given = [given]
    named = (
        each.split("=", 1) if isinstance(each, str) and "=" in each else (None, each)
        for each in given
    )
    return tuple(_read_input(name, source, model) for name, source in named)


def copy_as_fake(model: nn.Module, fake_mode: Any, dtype: torch.dtype | None) -> nn.Module:
    """A copy in training mode whose tensors are fake, with floating parameters in `dtype`."""
    fakes: dict[int, Any] = {}
    for module in model.modules():
        attributes = filter(torch.is_tensor, vars(module).values())
        with fake_mode:
            for tensor in (*module.buffers(recurse=False), *attributes):
                fakes[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            for parameter in module.parameters(recurse=False):
                kind = dtype if dtype and parameter.dtype.is_floating_point else parameter.dtype
                values = torch.empty(full_shape(parameter), dtype=kind, device="cpu")
                fakes[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
    return copy.deepcopy(model, fakes).train()


def _build_hugging_face(name: str, attention: str | None) -> nn.Module:
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise UsageError(
            f"Planning {name} needs transformers. Install it, or name a `module:factory`."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        choices = [*(config.architectures or ()), _task_class(config)]
        kind = next(getattr(transformers, each) for each in choices if hasattr(transformers, each))
        build = getattr(kind, "from_config", None) or kind._from_config
        with torch.device("meta"):
            model = build(config, **({"attn_implementation": attention} if attention else {}))
        stored, _ = transformers.PretrainedConfig.get_config_dict(name)
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(
            f"The model {name} cannot be built: {error}\nName a Hugging Face model, a folder with "
            "its config.json, or a `module:factory`."
        ) from error
    head = model.get_output_embeddings()
    if head is not None and stored.get("tie_word_embeddings") is False:
        # T5 is always built tied, and is untied only when a checkpoint with both is loaded.
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model


def _task_class(config: Any) -> str:
    return "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"


def _import_factory(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{name} cannot be imported: {error}. Write `package.module:function` or "
            "`path/to/file.py:function`."
        ) from error
    finally:
        sys.path.remove(str(folder))


def _build_without_weights(factory: Callable[[], nn.Module]) -> nn.Module:
    """Move each parameter to the meta device as it is registered, before it is initialized.

    Other tensors keep their values, which a constructor may read.
    """
    twins = WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            return None
        if parameter not in twins:
            twins[parameter] = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        return twins[parameter]

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return factory()


def _read_input(name: str | None, source: InputSource, model: nn.Module) -> Input:
    if isinstance(source, torch.Tensor):
        return Input(name, tuple(source.shape[1:]), source.dtype)
    sizes: Sequence[Any] = [source] if isinstance(source, int) else source
    dtype_name = ""
    if isinstance(source, str):
        text, _, dtype_name = source.partition(":")
        sizes = re.split("[x,]", text) if text else ()
    dtype = getattr(torch, dtype_name, dtype_name) if dtype_name else _usual_dtype(name, model)
    is_shape = all(str(size).isdecimal() and int(size) > 0 for size in sizes)
    if not is_shape or not isinstance(dtype, torch.dtype | None):
        raise UsageError(
            f"The input {name + '=' if name else ''}{source} cannot be read. Give one sample's "
            "shape, and a dtype if you like, as in input_ids=512 or 3x224x224:float32."
        )
    return Input(name, tuple(map(int, sizes)), dtype)


def _usual_dtype(name: str | None, model: nn.Module) -> torch.dtype | None:
    if name is not None:
        return torch.int64 if _INTEGER_NAMES.search(name) else None
    first = next((m for m in model.modules() if list(m.parameters(recurse=False))), None)
    return torch.int64 if isinstance(first, nn.Embedding) else None
