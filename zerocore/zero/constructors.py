"""Intercepting `torch.tensor(parameter)` and its like, which ask no `__torch_function__`.

The names in `torch` are replaced only for a while, since the compiler knows the functions by
their identity.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zerocore.torch_internals import register_stand_in


class Constructors:
    """Calls `before` with a constructor's data, between `intercept` and `restore`."""

    def __init__(self, before: Callable[[object], None]) -> None:
        self._functions = {}
        for name in ("tensor", "as_tensor", "asarray"):
            original = getattr(torch, name)
            self._functions[name] = original, (wrapper := _wrapped(original, before))
            register_stand_in(wrapper, original)

    def intercept(self) -> None:
        """Leaves a name alone that the script has replaced."""
        for name, (original, wrapper) in self._functions.items():
            if getattr(torch, name) is original:
                setattr(torch, name, wrapper)

    def restore(self) -> None:
        """Undo `intercept`."""
        for name, (original, wrapper) in self._functions.items():
            if getattr(torch, name) is wrapper:
                setattr(torch, name, original)


def _wrapped(original: Callable[..., Any], before: Callable[[object], None]) -> Callable[..., Any]:
    @functools.wraps(original)
    def construct(*args: Any, **kwargs: Any) -> Any:
        data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
        while isinstance(data, list | tuple) and data:  # A batch is too long to search.
            data = data[0]
        before(data)
        return original(*args, **kwargs)

    return construct
