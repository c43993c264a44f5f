"""Activation checkpointing from the config: which blocks, and how they are wrapped."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.hooks import RemovableHandle

from zerocore.config import Config
from zerocore.config.sections import ActivationCheckpointingConfig
from zerocore.log import is_first_rank, logger
from zerocore.recompute.kv_cache import CacheSwitch
from zerocore.recompute.replay import Replayer, copy_to_host, is_activation, unpack_from_host
from zerocore.recompute.tiling import apply_tiling
from zerocore.torch_internals import (
    has_storage,
    never_a_graph,
    storage_id,
    tree_leaves,
    with_side_effects,
)
from zerocore.zero.blocks import composite_blocks

# How Hugging Face, torch's CheckpointWrapper, Swin and OpenMMLab mark a block that they checkpoint.
_OWN_SWITCHES = ("gradient_checkpointing", "checkpoint_fn", "use_checkpoint", "with_cp")


class Recomputation:
    """Checkpoints the model's blocks and tiles its layers, as the config says, until `remove`."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.summary: str | None = None  # A line for the start-up summary.
        self._forwards: list[_CheckpointedForward] = []
        self._handles: list[RemovableHandle] = []
        self._model, self._section = model, config.activation_checkpointing
        self._tile_size, self._tiling = config.sequence_tile_size, ExitStack()
        self.apply()

    def apply(self) -> None:
        """Checkpoint the blocks that the model has now."""
        model, section = self._model, self._section
        self.remove()
        tiles = [apply_tiling(model, self._tile_size, self._tiling)] if self._tile_size else []
        self.summary = "; ".join(tiles) or None
        if not section.enabled:
            return

        blocks = candidate_blocks(model, section)
        chosen = list(blocks.items())[:: section.every]
        self._forwards = [
            _CheckpointedForward(name, block, section.cpu_checkpointing) for name, block in chosen
        ]
        own = sum(_checkpoints_itself(block) for _, block in chosen)
        self.summary = f"activation checkpointing: {len(chosen) - own} of {len(blocks)} blocks"
        if own:
            self.summary += f"; the model checkpoints {own} itself"
        if section.cpu_checkpointing:
            self.summary += "; saved inputs on the host"
        self.summary = "; ".join([self.summary, *tiles])
        if chosen:
            self._handles = CacheSwitch(model).attach(model)
        if is_first_rank():
            _warn_of_missing_blocks(model, section, bool(blocks))

    def remove(self) -> None:
        """Leave the model as it was."""
        while self._forwards:
            self._forwards.pop().remove()
        while self._handles:
            self._handles.pop().remove()
        self._tiling.close()


def candidate_blocks(
    model: nn.Module, section: ActivationCheckpointingConfig
) -> dict[str, nn.Module]:
    """The modules that the section would checkpoint if `every` were 1, by name."""
    if not section.modules:
        return composite_blocks(model)

    named: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_inside = any(name.startswith(f"{outer}.") or not outer for outer in named)
        if type(module).__name__ in section.modules and not is_inside:
            named[name] = module
    return named


@never_a_graph()
def saving_compiled_inputs(block: nn.Module, inputs: Sequence[Any]) -> AbstractContextManager[Any]:
    """`cpu_checkpointing` for a compiled call, whose graph cannot move what it saves."""
    forward = vars(block).get("forward")
    if not isinstance(forward, _CheckpointedForward) or not forward.on_host:
        return nullcontext()
    activations = {
        storage_id(leaf)
        for leaf in tree_leaves(inputs)
        if is_activation(leaf) and leaf.requires_grad and has_storage(leaf)
    }

    @never_a_graph()
    def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device]:
        # A copy keeps only dense strides, and the backward graph relies on them.
        moves = has_storage(tensor) and storage_id(tensor) in activations and tensor.is_contiguous()
        return copy_to_host(tensor) if moves else tensor.detach(), tensor.device

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack_from_host)


class _CheckpointedForward:
    """Stands in for one block's `forward`, so that hooks on the block still run once.

    It is an object, not a closure, so that a copy of the model calls the copy's own blocks.
    """

    def __init__(self, name: str, block: nn.Module, on_host: bool) -> None:
        self.on_host = on_host
        self._block = block
        self._previous = vars(block).get("forward")
        self._replayer: Replayer | None = Replayer(name or type(block).__name__, block, on_host)
        block.forward = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._previous or type(self._block).forward.__get__(self._block)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not `__wrapped__`, which the compiler of torch 2.11 cannot trace.
        forward = self._previous or partial(type(self._block).forward, self._block)
        if not self._replayer or not torch.is_grad_enabled() or _checkpoints_itself(self._block):
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():  # The compiler sees for itself what a block changes.
            return torch.utils.checkpoint.checkpoint(
                partial(with_side_effects, forward), *args, use_reentrant=False, **kwargs
            )
        if _is_inside_checkpoint():
            return forward(*args, **kwargs)
        return self._replayer(forward, *args, **kwargs)

    def remove(self) -> None:
        self._replayer = None  # In case another wrapper has come on top of this one.
        if vars(self._block).get("forward") is self:
            del self._block.forward
            if self._previous is not None:
                self._block.forward = self._previous


def _warn_of_missing_blocks(
    model: nn.Module, section: ActivationCheckpointingConfig, found_any: bool
) -> None:
    classes = sorted({type(module).__name__ for module in model.modules()})
    if unknown := [name for name in section.modules if name not in classes]:
        logger.warning(
            f"activation_checkpointing.modules names {', '.join(unknown)}, but the model has no "
            f"blocks of that class. Choose from {', '.join(classes)}."
        )
    elif not found_any:
        logger.warning(
            "Activation checkpointing is on, but found no blocks, so it saves nothing. Blocks are "
            "the children of a ModuleList or Sequential, other than single layers. Name the "
            "classes to checkpoint in activation_checkpointing.modules."
        )


def _checkpoints_itself(block: nn.Module) -> bool:
    return any(getattr(block, switch, False) for switch in _OWN_SWITCHES)


def _is_inside_checkpoint() -> bool:
    """Whether a checkpoint of either kind is making this call, for the first time or again."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(torch.utils.checkpoint):
        frame = frame.f_back
    return frame is not None
