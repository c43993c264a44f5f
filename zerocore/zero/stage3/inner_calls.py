"""Calls of the modules inside a block.

Note [Inside a block]
---------------------
A block's hooks unshard all its weights, so its submodules usually have nothing to do. They do when
the script calls one directly, and inside a checkpoint, which calls one again in backward. Hooks on
them would slow every call, and `torch.compile` would trace them into the block's graph. So each
has a wrapper in the place where `Module.compile` keeps its own, which the compiler passes by.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from zerocore.torch_internals import (
    call_override,
    call_with_hooks,
    never_a_graph,
    set_call_override,
)
from zerocore.zero.bucket import Bucket
from zerocore.zero.stage3.scheduler import scheduler


class InnerCall:
    """Unshards `buckets` around a module's call, unless a call further out has done so."""

    def __init__(
        self, module: nn.Module, buckets: list[Bucket], enter: Callable[..., None]
    ) -> None:
        self._module, self._buckets, self._enter = module, buckets, enter
        self._compiled: Callable[..., Any] | None = None

    def install(self) -> None:
        """Wrap the module's call, or wrap it again if the script has compiled it since."""
        if (current := call_override(self._module)) is not self:
            self._compiled = current
            set_call_override(self._module, self)

    def remove(self) -> None:
        """Undo `install`."""
        if call_override(self._module) is self:
            set_call_override(self._module, self._compiled)

    @never_a_graph(callees_too=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        call = self._compiled or call_with_hooks(module)
        if scheduler.is_prepared_for(self._buckets):
            return call(*args, **kwargs)
        try:
            self._enter(module, args)
            return call(*args, **kwargs)
        finally:
            scheduler.leave(module)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of the module is an ordinary module.
