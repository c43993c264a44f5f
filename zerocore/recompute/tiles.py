"""Running a function of single tokens on tiles of them, so that only one tile's activations live.

Each tile is checkpointed, and that is all. So parameters get one gradient from one backward, which
carries whatever the loss is later multiplied by.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zerocore.errors import UsageError
from zerocore.zero.stage3.scheduler import scheduler
from zerocore.zero.stage3.sharded_param import is_sharded


def on_tiles(
    function: Callable[..., Any], tiles: Iterable[Iterable[Any]], weights: Iterable[Any] | None
) -> list[Any]:
    """`function(*tile)` for each. At stage 3 `weights` are all-gathered once for all of them."""
    if scheduler.is_active():
        scheduler.unshard([each for each in weights or () if is_sharded(each)])
    call = partial(checkpoint, function, use_reentrant=False)
    return [(call if torch.is_grad_enabled() else function)(*tile) for tile in tiles]


class TiledMLP:
    """DeepSpeed's name and call."""

    @staticmethod
    def apply(
        fn: Callable[..., Tensor], self: Any, x: Tensor, shards: int, compute_params: Any = None
    ) -> Tensor:
        """`fn(self, x)`, on `shards` tiles of the dimension before the last."""
        tiles = zip(x.chunk(_checked(shards), -2), strict=True)
        return torch.cat(on_tiles(partial(fn, self), tiles, compute_params), -2)


class TiledFusedLogitsLoss:
    """DeepSpeed's name and call."""

    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Any = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """The sum or mean of `fn(self, x, y[, mask])` over tiles, with the batch flattened."""
        tensors = (each.flatten(0, 1) for each in (x, y, mask) if each is not None)
        tiles = zip(*(each.chunk(_checked(shards)) for each in tensors), strict=True)
        losses = on_tiles(partial(fn, self), tiles, compute_params)
        return _reduced(torch.stack(losses), output_reduction)


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str | None = None,
    compute_params: Iterable[nn.Parameter] | None = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """`fn` on tiles of dimension 1, by keyword. Every input that needs a gradient gets it."""

    def call(*tile: Tensor) -> Tensor:
        return fn(**dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass)

    length = -(-seqlen // _checked(shards))
    tiles = zip(*(each.split(length, 1) for each in kwargs_to_shard.values()), strict=True)
    outputs = [torch.atleast_1d(each) for each in on_tiles(call, tiles, compute_params)]
    return _reduced(torch.cat(outputs, output_unshard_dimension), output_reduction)


def _checked(shards: int) -> int:
    if shards < 1:
        raise UsageError(f"shards is {shards}. Pass the number of tiles, 1 or more.")
    return shards


def _reduced(values: Tensor, reduction: str | None) -> Tensor:
    if reduction not in (None, "mean", "sum"):
        raise UsageError(f'output_reduction is {reduction!r}. Use "mean", "sum" or None.')
    return values if reduction is None else getattr(values, reduction)()
