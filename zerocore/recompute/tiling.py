"""`sequence_tile_size`: tiling a model's MLPs and its loss, with no change to the script."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from zerocore.log import is_first_rank, warn_once
from zerocore.recompute.logits import tile_loss
from zerocore.recompute.tiles import on_tiles

# These look at neighbouring tokens, or at all of a batch.
_MIXING_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm)


def apply_tiling(model: nn.Module, tokens: int, undo: ExitStack) -> str:
    """Tile until `undo` is closed. Returns a line for the start-up summary."""
    mlps = find_mlps(model)
    for mlp in mlps:
        undo.callback(_TiledForward(mlp, tokens).remove)
    loss = " and the loss" if tile_loss(model, tokens, undo) else ""
    if not (mlps or loss) and is_first_rank():
        warn_once(
            f"sequence_tile_size has no effect, since {type(model).__name__} is no Hugging Face "
            "causal model. Call TiledMLP and TiledFusedLogitsLoss in its code."
        )
    return f"tiles of {tokens} tokens: {len(mlps)} MLPs{loss}"


def find_mlps(model: nn.Module) -> list[nn.Module]:
    """Those of transformers' own classes, which take each token by itself."""
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("MLP")
        and type(module).__module__.startswith("transformers.")
        and not any(isinstance(each, _MIXING_LAYERS) for each in module.modules())
        and not hasattr(module, "router")
    ]


class _TiledForward:
    """An object, not a closure, so that a copy of the model calls the copy's own modules."""

    def __init__(self, mlp: nn.Module, tokens: int) -> None:
        self._mlp, self._tokens = mlp, tokens
        self._previous: Callable[..., Any] | None = vars(mlp).get("forward")
        mlp.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._previous or partial(type(self._mlp).forward, self._mlp)
        if kwargs or len(args) != 1 or args[0].shape[:-1].numel() <= self._tokens:
            return forward(*args, **kwargs)
        hidden = args[0]
        flat = hidden.reshape(*[1] * (hidden.ndim - 2), -1, hidden.shape[-1])
        tiles = zip(flat.split(self._tokens, -2), strict=True)
        joined = torch.cat(on_tiles(forward, tiles, self._mlp.parameters()), -2)
        return joined.view(*hidden.shape[:-1], -1)

    def remove(self) -> None:
        if vars(self._mlp).get("forward") is self:
            del self._mlp.forward
            if self._previous is not None:
                self._mlp.forward = self._previous
