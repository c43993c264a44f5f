"""Finding a model's blocks: its repeated parts, each unsharded, recomputed or compiled as one."""

from torch import nn

from zerocore.zero.stage3.sharded_param import full_shape

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LEAF_MARK = "_z3_leaf"


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost children of module lists, by name.

    A child that holds a list of its own and over a quarter of the model, such as a whole encoder,
    is opened up instead.
    """
    too_large = _size(model) / 4
    blocks: dict[str, nn.Module] = {}

    def is_block(parent: nn.Module, child: nn.Module) -> bool:
        if is_marked_as_block(child):
            return True
        never_called = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not isinstance(parent, _LISTS) or never_called:
            return False
        return _size(child) <= too_large or not any(map(_is_stack, child.modules()))

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if is_block(parent, child):
                blocks[prefix + name] = child
            else:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return blocks


def composite_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks that are worth recomputing or compiling, each under its first name."""
    found = set(find_blocks(model).values())
    return {n: each for n, each in model.named_modules() if each in found and not _is_plain(each)}


def mark_as_block(module: nn.Module, flag: bool = True) -> None:
    """Have `find_blocks` take `module` as one block, wherever it stands."""
    setattr(module, _LEAF_MARK, flag)


def is_marked_as_block(module: nn.Module) -> bool:
    """Whether `mark_as_block` has."""
    return bool(vars(module).get(_LEAF_MARK))


def _is_plain(module: nn.Module) -> bool:
    """Whether it is one of torch's single layers, which keep little more than their input."""
    return type(module).__module__.startswith("torch.nn.") and not list(module.children())


def _is_stack(module: nn.Module) -> bool:
    """Whether it lists composite parts, unlike the Sequential of plain layers inside an MLP."""
    return isinstance(module, _LISTS) and any(
        any(True for _ in c.children()) for c in module.children()
    )


def _size(module: nn.Module) -> int:
    return sum(full_shape(parameter).numel() for parameter in module.parameters())
