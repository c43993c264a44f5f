"""Putting hooks on parameters."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zerocore.torch_internals import current_autograd_node, never_a_graph, post_accumulate_hooks


@contextmanager
def hookable(parameter: torch.Tensor) -> Iterator[torch.Tensor]:
    """A block in which a frozen parameter takes hooks too, which it needs once it is unfrozen."""
    required_grad = parameter.requires_grad
    yield parameter.requires_grad_(True)
    parameter.requires_grad_(required_grad)


def weakly(method: Callable[..., None], *first: Any) -> Callable[..., None]:
    """A hook that calls `method(*first, ...)` while its object lives.

    The garbage collector cannot follow a cycle through a tensor's hooks.
    """
    reference = weakref.WeakMethod(method)

    @never_a_graph()
    def hook(*args: Any) -> None:
        if (alive := reference()) is not None:
            alive(*first, *args)

    return hook


def after_all_others(hook: Callable[[], None]) -> Callable[[torch.Tensor], None]:
    """A post-accumulate hook that also follows those which the script adds later."""

    def run(parameter: torch.Tensor) -> None:
        if next(reversed(post_accumulate_hooks(parameter).values())) is run:
            hook()
            return

        def once(*_: Any) -> None:
            handle.remove()
            hook()

        handle = current_autograd_node().register_hook(once)

    return run
