"""An optimizer with those that it wraps, and the values of theirs that belong to no parameter."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from zerocore.accelerator import get_accelerator
from zerocore.errors import UnsupportedError
from zerocore.torch_internals import tree_leaves

#: Where a value is: a path to its dict, and its key there.
Place = tuple[str, str]


class Family:
    """Wrappers often share their groups and their state with the inner optimizer. Each counts once.

    Everything has a path from the outermost one, such as "base.state", which is equal on all ranks.
    """

    def __init__(self, source: Optimizer) -> None:
        self.source = source
        self.members = dict(_members(source, "", set()))

    def groups(self) -> dict[str, dict[str, Any]]:
        """The parameter groups."""
        return _distinct(
            (f"{path}param_groups.{index}", group)
            for path, member in self.members.items()
            for index, group in enumerate(member.param_groups)
        )

    def states(self) -> dict[str, dict[Any, Any]]:
        """Each member's `state`."""
        return _distinct((f"{path}state", member.state) for path, member in self.members.items())

    def tables(self) -> dict[str, dict[Any, Any]]:
        """The other dicts that hold something for each parameter, or are still empty."""
        states = set(map(id, self.states().values()))
        return _distinct(
            (path, value)
            for path, value in self.attributes()
            if isinstance(value, dict) and id(value) not in states
            if all(map(torch.is_tensor, value))
        )

    def attributes(self) -> Iterator[tuple[str, Any]]:
        """Those that torch's base class does not make."""
        for path, member in self.members.items():
            for name, value in vars(member).items():
                if name not in ("defaults", "param_groups", "state") and "_hooks" not in name:
                    yield path + name, value

    def dicts(self, with_attributes: bool) -> dict[str, dict[Any, Any]]:
        """All that may hold a value which the parameters share."""
        found = self.groups() | self.states()
        for path, state in self.states().items():
            found |= {f"{path}.{k}": v for k, v in state.items() if _is_named_dict(k, v)}
        if with_attributes:
            found |= {path: vars(member) for path, member in self.members.items()}
            found |= {k: v for k, v in self.attributes() if _is_named_dict(k, v)}
        return found

    def scalars(self, with_attributes: bool) -> dict[Place, Any]:
        """The shared numbers, flags and lists of those, in a form that ranks can exchange."""
        return {
            (path, key): _encode(value)
            for path, values in self.dicts(with_attributes).items()
            for key, value in values.items()
            if isinstance(key, str) and key not in ("params", "param_names") and _is_scalar(value)
        }

    def set_scalars(self, scalars: Mapping[Place, Any]) -> None:
        """Take what `scalars` gave on another rank, or in another run."""
        dicts, states = self.dicts(with_attributes=True), self.states()
        for (path, key), value in scalars.items():
            parent, _, name = path.rpartition(".")
            if path not in dicts and parent in states:  # The first step makes it.
                dicts[path] = states[parent].setdefault(name, {})
            if path in dicts:
                dicts[path][key] = _decode(value)


def check_inner_optimizers(source: Optimizer) -> None:
    """The engine trains what the outermost optimizer lists, so that must be everything."""
    listed = {id(p) for group in source.param_groups for p in group["params"]}
    for path, group in Family(source).groups().items():
        inner = (p for p in group["params"] if isinstance(p, torch.nn.Parameter))
        if any(p.requires_grad and id(p) not in listed for p in inner):
            raise UnsupportedError(
                f"{type(source).__name__}.{path} has a parameter that its own param_groups lack. "
                "List there all parameters that its inner optimizers step."
            )


def _members(optimizer: Optimizer, path: str, seen: set[int]) -> Iterator[tuple[str, Optimizer]]:
    seen.add(id(optimizer))
    yield path, optimizer
    for name, value in vars(optimizer).items():
        leaves = [] if name in ("state", "param_groups") else tree_leaves(value)
        for index, inner in enumerate(leaves):
            if isinstance(inner, Optimizer) and id(inner) not in seen:
                step = name if inner is value else f"{name}.{index}"
                yield from _members(inner, f"{path}{step}.", seen)


def _distinct(items: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    by_id: dict[int, tuple[str, Any]] = {}
    for path, value in items:
        by_id.setdefault(id(value), (path, value))
    return dict(by_id.values())


def _is_named_dict(key: Any, value: Any) -> bool:
    return isinstance(key, str) and isinstance(value, dict)


def _is_scalar(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(not torch.is_tensor(each) and _is_scalar(each) for each in value)
    if type(value) is torch.Tensor:
        return value.numel() == 1 and not value.is_complex()
    return value is None or isinstance(value, bool | int | float | str)


def _encode(value: Any) -> Any:
    if not torch.is_tensor(value):
        return list(value) if isinstance(value, list) else value
    dtype = str(value.dtype).removeprefix("torch.")
    return {"data": value.tolist(), "dtype": dtype, "device": value.device.type}


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    device = "cpu" if value["device"] == "cpu" else get_accelerator().device()
    return torch.tensor(value["data"], dtype=getattr(torch, value["dtype"]), device=device)
