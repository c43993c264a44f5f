"""Keeping an engine's state alive for exactly as long as its model.

A script may keep the model and drop the engine, and its backward must then go on alike on all
ranks, whenever each collects its garbage. So the modules own the state. Hooks and registries refer
to it weakly, since the collector can free nothing that they hold.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_ATTRIBUTE = "_zerocore_engines"


class _Anchor(list[object]):
    def __reduce_ex__(self, protocol: Any) -> tuple[type[list[object]], tuple[()]]:
        return list, ()  # A copy of the module is an ordinary module.


@contextmanager
def anchored(state: object, model: nn.Module) -> Iterator[None]:
    """A block in which each of the model's modules keeps `state` alive."""
    modules = list(map(vars, model.modules()))
    for attributes in modules:
        attributes[_ATTRIBUTE] = _Anchor([*attributes.get(_ATTRIBUTE, ()), state])
    yield
    for attributes in modules:
        if others := _Anchor(each for each in attributes.pop(_ATTRIBUTE) if each is not state):
            attributes[_ATTRIBUTE] = others
