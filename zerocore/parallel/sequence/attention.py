"""Sequence parallelism for Hugging Face models.

A hook on the model gathers what attention must know of the whole sequence, and passes it down as a
keyword. The wrapper in transformers' table of attention functions acts only on that keyword, so
other models run as before.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zerocore.comm.world import init_distributed
from zerocore.errors import UnsupportedError, UsageError
from zerocore.log import warn_once
from zerocore.parallel.grid import Grid, make_grid
from zerocore.parallel.sequence import rotary
from zerocore.parallel.sequence.exchange import check_heads, gather_sequence, scatter_sequence
from zerocore.parallel.sequence.masks import WholeSequences
from zerocore.parallel.tensor.splits import requested_size

_KEYWORD, _SETTINGS = "zerocore_sequences", "_zerocore_sequence_parallel"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class _Settings:
    """Only numbers, so that a copy of the model is split like the original."""

    size: int
    tensor_size: int
    disable_in_eval: bool


class UlyssesSPAttentionHF:
    """DeepSpeed's name for the entry point."""

    @staticmethod
    def register_with_transformers(
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> Grid | None:
        """Have a model take 1/S of each sequence. Returns the mpu for `initialize`. Collective.

        A name stands for the model that `initialize` gets with that mpu. Batches may have any size
        and length, and attention is of the model's own kind, so those arguments have no effect.
        """
        if sequence_parallel_size == 1:
            return None
        init_distributed()
        model = model_name_or_path if isinstance(model_name_or_path, nn.Module) else None
        settings = _Settings(sequence_parallel_size, requested_size(model), disable_in_eval)
        grid = make_grid(settings.size, settings.tensor_size)
        if model is not None:
            _attach(settings, model)
        return replace(grid, prepare=partial(_attach, settings))


def _attach(settings: _Settings, model: nn.Module) -> None:
    text_model = _find_text_model(model)
    config: Any = text_model.config
    if config._attn_implementation == "eager":
        raise UnsupportedError(
            'Sequence parallelism cannot wrap "eager" attention. Load the model with '
            'attn_implementation="sdpa" or "flash_attention_2".'
        )
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if not others and _has_convolutions(text_model):
        others = {"recurrent or convolutional"}
    if others:
        raise UnsupportedError(
            f"{type(text_model).__name__} has {min(others)} layers, which sequence parallelism "
            "cannot split. Use sequence_tile_size and activation checkpointing."
        )
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % settings.tensor_size == 0:  # Or tensor parallelism will say so.
        heads, key_heads = (max(1, each // settings.tensor_size) for each in (heads, key_heads))
        check_heads(heads, key_heads, settings.size)
    if _SETTINGS not in vars(text_model):
        text_model.register_forward_pre_hook(_gather_positions, with_kwargs=True)
        text_model.register_forward_hook(_check_use, with_kwargs=True)
        rotary.attach(text_model)
    setattr(text_model, _SETTINGS, settings)


def _has_convolutions(model: nn.Module) -> bool:
    layers = getattr(model, "layers", model)  # An audio encoder beside them does not count.
    return any(isinstance(each, nn.Conv1d) for each in layers.modules())


def _find_text_model(model: nn.Module) -> nn.Module:
    """The innermost module that has the text config and the token embedding."""
    pretrained = [each for each in model.modules() if hasattr(type(each), "base_model_prefix")]
    if not pretrained:
        raise UsageError(
            f"{type(model).__name__} is no Hugging Face model. Wrap its attention in "
            "DistributedAttention instead."
        )
    config = pretrained[0].config.get_text_config()  # type: ignore[union-attr, operator]
    return [each for each in pretrained if each.config is config][-1]


def _gather_positions(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    settings = vars(model)[_SETTINGS]
    # A loaded model is in eval mode, but a batch with `shift_labels` has been cut by the adapter.
    if settings.disable_in_eval and not model.training and "shift_labels" not in kwargs:
        if torch.is_grad_enabled():
            warn_once("In eval mode each rank's tokens are a whole sequence. Call model.train().")
        rotary.set_last_position(model, None)
        return None
    group = make_grid(settings.size, settings.tensor_size).sequence
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    tokens = next(each for each in given if each is not None)
    (batch, length), mask = tokens.shape[:2], kwargs.get("attention_mask")
    if (positions := kwargs.get("position_ids")) is None:
        positions = torch.arange(length, device=tokens.device)[None] + group.rank() * length
    is_plain_mask = mask is None or (torch.is_tensor(mask) and mask.shape == (batch, length))
    if len(args) > 1 or positions.ndim != 2 or not is_plain_mask:
        raise UnsupportedError(
            "Under sequence parallelism, attention_mask and position_ids must be keywords, of the "
            f"shape of this rank's tokens, {[batch, length]}. Pack documents by position_ids."
        )
    _wrap(model.config._attn_implementation)  # type: ignore[union-attr, arg-type]
    whole = WholeSequences(positions.long().expand(batch, -1), mask, group)
    rotary.set_last_position(model, whole.positions.max())
    return args, kwargs | {"attention_mask": None, "position_ids": positions, _KEYWORD: whole}


def _check_use(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if _KEYWORD in kwargs and not kwargs[_KEYWORD].uses:
        raise UnsupportedError(
            f"{type(model).__name__} does not pass its keywords to transformers' attention "
            "interface, so each rank has attended only to its own tokens. Use a size of 1."
        )


def _wrap(kernel: str) -> None:
    functions = importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
    if kernel in functions and getattr(functions[kernel], "func", None) is not _attend:
        functions[kernel] = partial(_attend, kernel, functions[kernel])


def _attend(
    kernel: str,
    usual: Callable[..., tuple[Tensor, Any]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """Tensors are [batch, heads, tokens, size], and the result has the tokens before the heads."""
    if (whole := kwargs.pop(_KEYWORD, None)) is None:
        return usual(module, query, key, value, attention_mask, *args, **kwargs)
    is_bias = torch.is_tensor(attention_mask) and attention_mask.is_floating_point()
    if is_bias or kwargs.get("position_bias") is not None:
        raise UnsupportedError("Sequence parallelism cannot split an attention bias. Use size 1.")
    whole.uses += 1
    group = whole.group
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    query, key, value = (each.transpose(1, 2) for each in gather_sequence(query, key, value, group))
    if (is_causal := kwargs.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", True)
    mask = whole.mask(kernel, is_causal, _window_of(module, kwargs))
    kwargs["position_ids"] = None  # They are only this rank's.
    if kernel not in ("sdpa", "flex_attention") and kwargs.get("cu_seq_lens_q") is None:
        kwargs |= whole.flash_keywords
    if kwargs.get("s_aux") is not None:  # An attention sink for each head.
        kwargs["s_aux"] = kwargs["s_aux"].chunk(group.size())[group.rank()]
    view = _WithOwnHeads(module, query.shape[1] // key.shape[1])
    output, _ = usual(view, query, key, value, mask, *args, **kwargs)
    return scatter_sequence(output, group).contiguous(), None


def _window_of(module: Any, kwargs: dict[str, Any]) -> int | None:
    """A few models put their sliding window only into the mask, which is of no use here."""
    if "sliding_window" in kwargs:
        return kwargs["sliding_window"]
    if not hasattr(sys.modules.get(type(module).__module__), "create_sliding_window_causal_mask"):
        return None  # The model ignores any window in its config.
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


@dataclass
class _WithOwnHeads:
    """The attention module as the kernel is to see it."""

    module: nn.Module
    num_key_value_groups: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)
