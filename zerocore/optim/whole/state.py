"""Each parameter's state, which stays in the optimizer's own dicts on the rank that owns it."""

from collections.abc import Iterable
from typing import Any

import torch

from zerocore.optim.whole.family import Family
from zerocore.torch_internals import tree_leaves, tree_map_only

# Under this key a parameter's state has its entries in the family's other dicts, by their paths.
_OTHERS = "zerocore.others"


class _Elsewhere(dict[Any, Any]):
    """Another rank's state. Like an empty fragment's, its tensors can be edited to no effect."""

    def __missing__(self, key: Any) -> torch.Tensor:
        return torch.empty(0)


class WholeState:
    """Reads and writes all that a family keeps for a parameter, as one dict."""

    def __init__(self, family: Family, parameters: Iterable[torch.Tensor]) -> None:
        self._family = family
        # Some constructors put settings there, which every rank needs, with or without state.
        self._settings = {
            (path, id(parameter)): dict(entries)
            for parameter in parameters
            for path, state in family.states().items()
            if (entries := state.get(parameter)) and not any(map(_has_tensors, entries.values()))
        }

    def read(self, parameter: torch.Tensor) -> dict[Any, Any]:
        """The live values."""
        dicts = self._family.states() | self._family.tables()
        found = {path: each[parameter] for path, each in dicts.items() if parameter in each}
        own = found.pop("state", {})
        return {**own, _OTHERS: found} if found else dict(own)

    def write(self, parameter: torch.Tensor, values: dict[Any, Any]) -> None:
        """Replace the parameter's state."""
        given = {"state": {k: v for k, v in values.items() if k != _OTHERS}}
        given |= values.get(_OTHERS, {})
        for path, state in self._family.states().items():
            state.pop(parameter, None)
            if entries := self._settings.get((path, id(parameter)), {}) | given.get(path, {}):
                state[parameter] = entries
        for path, table in self._family.tables().items():
            if path in given:
                table[parameter] = given[path]

    def mark_elsewhere(self, parameters: list[torch.Tensor], is_marked: bool) -> None:
        """Drop these parameters' state. While it `is_marked`, the script may still edit it."""
        for path, state in self._family.states().items():
            for parameter in parameters:
                state.pop(parameter, None)
                settings = self._settings.get((path, id(parameter)), {})
                if is_marked or settings:
                    state[parameter] = _Elsewhere(settings) if is_marked else dict(settings)


def moved(state: Any, device: torch.device) -> Any:
    """With each tensor moved but the scalars, which optimizers keep on the host on purpose."""
    return tree_map_only(torch.Tensor, lambda each: each.to(device) if each.ndim else each, state)


def _has_tensors(value: Any) -> bool:
    return any(map(torch.is_tensor, tree_leaves(value)))
