"""One rank's share of a model and of its inputs, under tensor and sequence parallelism."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zerocore.config import Config
from zerocore.memory.models import Input
from zerocore.parallel.grid import check_sizes
from zerocore.parallel.mesh import Mesh
from zerocore.parallel.tensor.plan import plan_layers
from zerocore.zero.stage3.sharded_param import full_shape


def first_mesh(ranks: int, config: Config) -> Mesh:
    """That of rank 0."""
    sequence, tensor = config.sequence_parallel_size, config.tensor_parallel.autotp_size
    check_sizes(ranks, sequence, tensor)
    shard = tuple(range(0, ranks, tensor))
    return Mesh(0, shard, shard[::sequence], tuple(range(tensor)), tensor)


def own_tokens(inputs: Sequence[Input], size: int) -> list[Input]:
    """Attention has all tokens and 1/size of the heads, which takes as much memory."""
    return [
        replace(each, shape=(-(-each.shape[0] // size), *each.shape[1:])) if each.shape else each
        for each in inputs
    ]


def own_layers(model: nn.Module, size: int) -> nn.Module:
    """A meta copy with the first rank's parts. Local ops stand for its collectives."""
    if size == 1:
        return model
    twins = {
        id(p): nn.Parameter(
            torch.empty(full_shape(p), dtype=p.dtype, device="meta"), p.requires_grad
        )
        for p in model.parameters()
    }
    model, done = copy.deepcopy(model, twins), set()
    for layer in (each for each in plan_layers(model, size) if each.style != "heads"):
        module: Any = layer.module
        dim = int("rows" in layer.style)
        for parameter in module.parameters(recurse=False):
            if parameter.ndim > dim and id(parameter) not in done:
                parameter.data = parameter.data.chunk(size, dim)[0].clone()
                done.add(id(parameter))
        if layer.key_heads:
            module.register_forward_hook(partial(_widened, module.out_features // layer.key_heads))
            layer.fit_attention(size)
        elif layer.style == "gathered columns":
            module.register_forward_hook(partial(_widened, module.out_features))
        elif layer.style == "rows of whole input":
            module.register_forward_pre_hook(partial(_own_features, size))
    return model


def _widened(width: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return nn.functional.pad(output, (0, width - output.shape[-1]))


def _own_features(size: int, module: nn.Module, args: Any) -> Tensor:
    return args[0].chunk(size, -1)[0].clone()
