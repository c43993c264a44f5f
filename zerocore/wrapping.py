"""Wrapping a function of another library, where it offers no hook."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_once(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have calls of the owner's function go to `wrapper`, with that function as first argument."""
    usual = getattr(owner, name, None)
    if usual is None or hasattr(usual, "_zerocore_wraps"):
        return

    @functools.wraps(usual)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(usual, *args, **kwargs)

    vars(wrapped)["_zerocore_wraps"] = True
    setattr(owner, name, wrapped)
