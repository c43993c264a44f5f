"""Giving layers torch's parallel styles, and taking over those that the script has given one."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from zerocore.errors import UnsupportedError
from zerocore.parallel.tensor.plan import Layer
from zerocore.parallel.tensor.splits import Split, show_as_distributed


def parallelize(layers: list[Layer], mesh: DeviceMesh) -> None:
    """Hook the layers. Their parameters stay the same objects, and the caller cuts them."""
    siblings = Counter(each.parent for each in layers if each.parent and "columns" in each.style)
    inputs = {parent: _SharedInput(mesh, count) for parent, count in siblings.items() if count > 1}
    for layer in layers:
        module = layer.module
        own = dict(module.named_parameters(recurse=False))
        shapes = {name: getattr(each, "ds_shape", None) or each.shape for name, each in own.items()}
        if layer.style == "heads":
            splits = {name: Split(mesh, shapes[name], None, sums_gradient=True) for name in own}
            show_as_distributed(module, splits)
            continue
        if layer.parent in inputs and "columns" in layer.style:
            module.register_forward_pre_hook(inputs[layer.parent])  # type: ignore[index]
        # torch gets stand-ins without elements, since the real ones may be sharded already.
        buffers = dict(module.named_buffers(recurse=False))
        for name in own:
            setattr(module, name, nn.Parameter(torch.empty(shapes[name], device="meta")))
        parallelize_module(module, mesh, _style_of(layer), src_data_rank=None)
        splits = {name: _split_of(layer.name, getattr(module, name)) for name in own}
        for name, tensor in (own | buffers).items():
            setattr(module, name, tensor)
        show_as_distributed(module, splits)
        if layer.key_heads:
            module.register_forward_hook(partial(_take_own_head, layer.key_heads))
            layer.fit_attention(mesh.size())


def take_over(model: nn.Module) -> dict[Tensor, nn.Parameter]:
    """Put a plain parameter in the place of each DTensor. Returns the new one for each old one."""
    found: dict[nn.Module, dict[str, Split]] = {}
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        if splits := {n: _split_of(f"{path}.{n}", p) for n, p in own if isinstance(p, DTensor)}:
            found[module] = splits
    parts: dict[Tensor, nn.Parameter] = {
        each: nn.Parameter(each.to_local().detach(), each.requires_grad)
        for each in model.parameters()
        if isinstance(each, DTensor)
    }
    for module, splits in found.items():
        for name in splits:
            setattr(module, name, parts[getattr(module, name)])
        show_as_distributed(module, splits)
    return parts


def _split_of(name: str, tensor: DTensor) -> Split:
    first, *others = tensor.placements
    if others or not (first.is_replicate() or type(first).__name__ == "Shard"):
        raise UnsupportedError(
            f"{name} is a DTensor with the placements {tensor.placements}. Split it over a mesh of "
            'one dimension, such as mesh["tp"], and leave data parallelism to the engine.'
        )
    return Split(tensor.device_mesh, tensor.shape, getattr(first, "dim", None))


def _style_of(layer: Layer) -> ParallelStyle:
    if layer.key_heads:
        return ColwiseParallel(output_layouts=Replicate(), use_local_output=False)
    if "columns" in layer.style:
        return ColwiseParallel(output_layouts=None if layer.style == "columns" else Replicate())
    return RowwiseParallel(input_layouts=None if layer.style == "rows" else Replicate())


def _take_own_head(heads: int, module: nn.Module, args: Any, output: DTensor) -> Tensor:
    """Several ranks need the same key/value head, and their gradients for it add up."""
    mesh = output.device_mesh
    whole = output.to_local(grad_placements=[Partial()])
    return whole.chunk(heads, -1)[mesh.get_local_rank() * heads // mesh.size()].contiguous()


class _SharedInput:
    """Gives siblings one DTensor for one input, so that backward all-reduces its gradient once."""

    def __init__(self, mesh: DeviceMesh, siblings: int) -> None:
        self._mesh, self._siblings = mesh, siblings
        self._last: tuple[Tensor, DTensor, int] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedInput":
        return _SharedInput(self._mesh, self._siblings)

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        last, self._last = self._last, None
        if len(args) != 1 or not (torch.is_grad_enabled() and args[0].requires_grad):
            return None
        if last is None or last[0] is not args[0]:
            last = args[0], DTensor.from_local(args[0], self._mesh, [Replicate()]), 0
        given, shared, uses = last
        self._last = (given, shared, uses + 1) if uses + 1 < self._siblings else None
        return (shared,)
