"""Reading a Hugging Face model's own plan: which layers are split, and how."""

import inspect
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from zerocore.errors import ConfigError, UnsupportedError

Style = Literal["columns", "gathered columns", "rows", "rows of whole input", "vocabulary", "heads"]

_STYLES: dict[str, Style | None] = {
    "colwise": "columns",
    "colwise_gather_output": "gathered columns",
    "colwise_rep": "gathered columns",
    "rowwise": "rows",
    "rowwise_split_input": "rows of whole input",
    "rowwise_rep": "rows of whole input",
    "embedding_rowwise": "vocabulary",
    "replicated_with_grad_allreduce": "heads",  # Whole, but applied to this rank's heads.
    "replicate": None,
    "replicated": None,
}
_KEY_PROJECTIONS = ("k_proj", "v_proj")
# These lie between a split by columns and one by rows, but some plans leave them out.
_ON_OWN_FEATURES = ("act_fn", "activation_fn", "q_norm", "k_norm", "q_layernorm", "k_layernorm")


@dataclass(frozen=True)
class Layer:
    """One module that is split."""

    name: str
    module: nn.Module
    style: Style
    parent: nn.Module | None = None  # Set if its siblings may have the same input.
    key_heads: int = 0  # Set if it makes keys or values, of fewer heads than there are ranks.

    def fit_attention(self, size: int) -> None:
        """Tell the attention module that each rank's query heads now share one key/value head."""
        attention: Any = self.parent
        if self.name.endswith("k_proj") and hasattr(attention, "num_key_value_groups"):
            attention.num_key_value_groups = attention.num_key_value_groups * self.key_heads // size


def plan_layers(model: nn.Module, size: int) -> list[Layer]:
    """The layers to split among `size` ranks. Raises if the model does not allow it."""
    owner = next((each for each in model.modules() if vars(each).get("_tp_plan")), None)
    rules: dict[str, str] = dict(vars(owner)["_tp_plan"]) if owner is not None else {}
    if owner is None or set(rules) <= {"lm_head"}:
        raise UnsupportedError(
            f"{type(model).__name__} has no transformers plan for tensor parallelism. Split it "
            "with torch's parallelize_module before `initialize`, or use ZeRO stage 3 alone."
        )
    if unknown := {name: style for name, style in rules.items() if style not in _STYLES}:
        raise UnsupportedError(
            f"The plan of {type(owner).__name__} splits {min(unknown)} as "
            f"{unknown[min(unknown)]!r}, which is not supported. Use ZeRO stage 3 alone."
        )
    whole_head = _head_that_is_read(owner)
    layers = []
    for name, module in owner.named_modules():
        style = _STYLES.get(rules.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), ""))
        if style and module is not whole_head:
            parent = owner.get_submodule(name.rpartition(".")[0])
            layers += _layers_in(name, module, style, parent, size)
    return _with_ties_kept(layers + _left_out(layers), model)


def _head_that_is_read(model: Any) -> nn.Module | None:
    """A forward from elsewhere, such as TRL's or Liger's, uses the head's weight without a call."""
    code = getattr(inspect.unwrap(type(model).forward), "__module__", "")
    is_original = "forward" not in vars(model) and code.startswith("transformers.")
    return None if is_original else getattr(model, "lm_head", None)


def _left_out(layers: list[Layer]) -> list[Layer]:
    """Modules with parameters that see only this rank's features, so their gradients add up."""
    planned = {layer.module for layer in layers}
    return [
        Layer(f"{layer.name.rpartition('.')[0]}.{name}", module, "heads")
        for layer in layers
        if layer.style == "rows" and layer.parent is not None
        for name, module in layer.parent.named_children()
        if name in _ON_OWN_FEATURES and module not in planned and list(module.parameters())
    ]


def _layers_in(name: str, module: Any, style: Style, parent: Any, size: int) -> list[Layer]:
    """The module itself, or if PEFT has wrapped it, the pretrained layer and its adapters."""
    base = getattr(module, "base_layer", module)
    if style == "heads":
        return [Layer(name, module, style)]
    is_plain = isinstance(base, nn.Embedding if style == "vocabulary" else nn.Linear)
    is_lora = hasattr(module, "lora_A") and not getattr(module, "lora_magnitude_vector", None)
    if not is_plain or hasattr(base.weight, "quant_state") or not (base is module or is_lora):
        if style in ("vocabulary", "gathered columns", "rows of whole input"):
            return []  # Its input and output are whole, so it may stay whole.
        raise UnsupportedError(
            f"{name} is a {type(module).__name__} that tensor parallelism cannot split. It takes "
            "unquantized linear layers, with or without plain LoRA. Use ZeRO stage 3 alone."
        )
    if style == "vocabulary":
        return [Layer(name, base, style)] if base is module else []
    key_heads = _check_size(name, base, style, parent, size)
    layers = [Layer(name, base, style, parent, key_heads)]
    side = "lora_B" if "columns" in style else "lora_A"
    for adapter, linear in getattr(module, side, {}).items():
        layers.append(Layer(f"{name}.{side}.{adapter}", linear, style, None, key_heads))
    return layers


def _check_size(name: str, layer: Any, style: Style, parent: Any, size: int) -> int:
    """Returns `Layer.key_heads`."""
    count = layer.out_features if "columns" in style else layer.in_features
    what = "features"
    if style in ("columns", "rows") and isinstance(width := getattr(parent, "head_dim", None), int):
        count, what = count // width, "head(s)"
        if name.endswith(_KEY_PROJECTIONS) and count < size and size % count == 0:
            return count
    if count % size and style != "gathered columns":
        raise ConfigError(
            f"{name} has {count} {what}, which a tensor-parallel size of {size} does not divide. "
            "Use a size that does."
        )
    return 0


def _with_ties_kept(layers: list[Layer], model: nn.Module) -> list[Layer]:
    """Split a tied head and its embedding alike, or else leave both whole."""
    users: dict[int, list[tuple[str, nn.Module]]] = defaultdict(list)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            users[id(parameter)].append((name, module))
    planned = {layer.module: layer for layer in layers}
    for sharing in (each for each in users.values() if len(each) > 1):
        for name, module in sharing if any(each in planned for _, each in sharing) else ():
            if type(module) is nn.Embedding:
                planned.setdefault(module, Layer(name, module, "vocabulary"))
        styles = {planned[each].style if each in planned else None for _, each in sharing}
        if len(styles) == 1 or styles == {"vocabulary", "gathered columns"}:
            continue
        if not styles <= {None, "vocabulary", "gathered columns"}:
            raise UnsupportedError(
                f"{sharing[0][0]} and {sharing[1][0]} share a weight, which the plan splits in "
                "different ways. Use ZeRO stage 3 alone."
            )
        for _, module in sharing:
            planned.pop(module, None)
    return list(planned.values())
