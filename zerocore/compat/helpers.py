"""Small functions that scripts and libraries import from DeepSpeed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from zerocore.errors import ConfigError
from zerocore.torch_internals import tree_map_only
from zerocore.zero.blocks import mark_as_block


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies that do not drag a whole bucket into the file. Tied tensors stay tied."""
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in copies:
            copies[view] = tensor.detach().to(device, copy=True)
        return copies[view]

    return tree_map_only(torch.Tensor, clone, item)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Have stage 3 gather each module of these classes, or class names, as one block."""

    def is_leaf(module: nn.Module) -> bool:
        kind = type(module)
        names = (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
        return any(
            leaf in names if isinstance(leaf, str) else isinstance(module, leaf)
            for leaf in leaf_module_classes
        )

    leaves = list(filter(is_leaf, model.modules()))
    if raise_if_not_found and not leaves:
        raise ConfigError(f"The model has no module of {leaf_module_classes}. Check the names.")
    for leaf in leaves:
        mark_as_block(leaf)
    return leaves


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """transformers replaces this while it loads a model. `zero.Init` wraps no constructor."""
    return fn


def recursive_getattr(model: Any, module_name: str) -> Any:
    """Follow a dotted name."""
    return functools.reduce(getattr, module_name.split("."), model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    """Set the last part of a dotted name."""
    *parents, name = module_name.split(".")
    setattr(functools.reduce(getattr, parents, model), name, module)
