"""Letting `torch.func.grad`, `vjp` and `jacrev` run at stage 3.

Note [Function transforms]
--------------------------
The transforms refuse to run under saved-tensor hooks, since a hook is shown their wrappers, and one
that detaches a wrapper loses the outer derivatives. But stage 3 needs its hooks inside a transform
too, where a submodule is resharded before the transform's own backward, and `SavedWrapper` keeps
those derivatives. So while a stage 3 engine lives, the refusal applies only to other hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from zerocore.torch_internals import (
    disable_saved_tensors_hooks,
    enable_saved_tensors_hooks,
    never_a_graph,
    replace_transform_steps,
    rewrapped,
    why_saved_tensors_hooks_are_disabled,
    wrap_for_grad,
)
from zerocore.zero.stage3.sharded_param import is_sharded


class SavedWrapper(NamedTuple):
    """What a transform saves for its own backward."""

    wrapper: torch.Tensor
    contents: torch.Tensor
    version: int  # Of the contents.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "SavedWrapper":
        """With a new wrapper, since the old one may hold the node that is saving it."""
        if isinstance(contents := torch.func.debug_unwrap(tensor), nn.Parameter):
            with torch.enable_grad():
                tensor = tensor.view_as(tensor)  # Resharding leaves a view its elements.
        return cls(rewrapped(tensor), contents, contents._version)


class Transforms:
    """See Note [Function transforms]."""

    def __init__(self, are_hooks_ours: Callable[[], bool]) -> None:
        self._users = 0
        self._undo = ExitStack()

        @never_a_graph()
        def disable_hooks(reason: str, *rest: Any) -> None:
            if not (_is_transform(reason) and are_hooks_ours()):
                disable_saved_tensors_hooks(reason, *rest)

        self._disable_hooks = disable_hooks

    @contextmanager
    def allow(self) -> Iterator[None]:
        """A block in which they work. Several may overlap."""
        if not self._users:
            self._undo.enter_context(replace_transform_steps(self._disable_hooks, _wrap_argument))
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def hooks_enabled() -> Iterator[None]:
    """A block that may set hooks, even inside a transform that began under none."""
    if is_refused := _is_transform(reason := why_saved_tensors_hooks_are_disabled() or ""):
        enable_saved_tensors_hooks()
    try:
        yield
    finally:
        if is_refused:
            disable_saved_tensors_hooks(reason)


def _is_transform(reason: str) -> bool:
    return reason.startswith("torch.func.")


@never_a_graph()
def _wrap_argument(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """Wrapping intercepts nothing, and would take a sharded parameter for an empty tensor."""
    if not torch.compiler.is_compiling() and is_sharded(tensor):
        tensor.view_as(tensor)  # A use unshards it, or raises with its name.
    return wrap_for_grad(tensor, level)
