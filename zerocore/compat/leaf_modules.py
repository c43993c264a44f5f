"""Marking modules that stage 3 gathers as one block. Marks are read by `initialize`."""

from collections.abc import Callable, Sequence

from torch import nn

from zerocore.errors import ConfigError
from zerocore.zero.blocks import is_marked_as_block, mark_as_block


def z3_leaf_module(model: nn.Module) -> bool:
    return is_marked_as_block(model)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(is_marked_as_block, model.modules()))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    mark_as_block(model, flag)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark each module of these classes, or class names."""
    return _by_class(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _by_class(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules, and the names that none has."""
    return _by_name(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: list[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Likewise, by the ends of their names."""
    return _by_name(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def _by_class(
    model: nn.Module, classes: Sequence[type | str], flag: bool, must_find: bool
) -> list[nn.Module]:
    def is_leaf(module: nn.Module) -> bool:
        kind = type(module)
        names = (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
        return any(
            leaf in names if isinstance(leaf, str) else isinstance(module, leaf) for leaf in classes
        )

    leaves = list(filter(is_leaf, model.modules()))
    if must_find and not leaves:
        raise ConfigError(f"The model has no module of {classes}. Check the names.")
    for leaf in leaves:
        mark_as_block(leaf, flag)
    return leaves


def _by_name(
    model: nn.Module,
    wanted: list[str],
    fits: Callable[[str, str], bool],
    flag: bool,
    must_find: bool,
) -> tuple[list[nn.Module], list[str]]:
    modules = dict(model.named_modules())
    missing = [each for each in wanted if not any(fits(name, each) for name in modules)]
    if must_find and missing:
        raise ConfigError(f"No module's name fits {missing}. See model.named_modules().")
    leaves = [modules[name] for name in modules if any(fits(name, each) for each in wanted)]
    for leaf in leaves:
        mark_as_block(leaf, flag)
    return leaves, missing
