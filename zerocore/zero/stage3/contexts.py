"""Weights that an autograd Function keeps as attributes of its context.

Note [Weights on ctx]
---------------------
`ctx.w = weight` passes the saved-tensor hooks by, and an extension that then takes the weight's
pointer passes `__torch_function__` by. So when a module call ends, each context that it made is
searched. One that holds a parameter unshards it before its backward. One that holds a view of a
bucket, which would keep the whole buffer, holds a note in its place until then.

torch has no hook for a new context, so their base class has an `__init__` while a stage 3 engine
lives. A walk of the graph would cost every model time, and miss a loss left on an attribute.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from zerocore.torch_internals import never_a_graph, tree_leaves
from zerocore.zero.bucket import Bucket
from zerocore.zero.params import lookup

if TYPE_CHECKING:
    from zerocore.zero.stage3.scheduler import Scheduler


class Contexts:
    """Those that the running module calls have made; see Note [Weights on ctx]."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self._by_call: list[list[weakref.ref[Any]]] = []
        self._watchers = 0

    @contextmanager
    def watch(self) -> Iterator[None]:
        """A block in which new contexts are seen. Several may overlap."""

        @never_a_graph()
        def note(ctx: Any) -> None:
            if self._by_call:
                self._by_call[-1].append(weakref.ref(ctx))

        BackwardCFunction.__init__ = note  # type: ignore[method-assign, assignment]
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1
            if not self._watchers:
                del BackwardCFunction.__init__

    def enter(self) -> None:
        """Begin a module call."""
        self._by_call.append([])

    def leave(self) -> None:
        """End the innermost one, while its buckets are still unsharded."""
        for reference in self._by_call.pop():
            if (ctx := reference()) is not None:
                self._hook(ctx)

    def _hook(self, ctx: Any) -> None:
        scheduler, attributes = self._scheduler, vars(ctx)
        noted = {
            name: notes
            for name, value in attributes.items()
            if (notes := _replaced(value, self._note_of)) is not value
        }
        if not (noted or _buckets_in(attributes)):
            return

        @never_a_graph()
        def before(_: Any) -> None:
            for name, notes in noted.items():
                attributes[name] = _replaced(notes, scheduler.read_if_note)
            scheduler.use_together(_buckets_in(attributes))

        @never_a_graph()
        def after(*_: Any) -> None:
            attributes.update(noted)

        with suppress(RuntimeError):  # It is in no graph, and will have no backward.
            ctx.register_prehook(before)
            ctx.register_hook(after)
            after()

    def _note_of(self, value: Any) -> Any:
        """A note would lose a tensor's class, attributes and history."""
        is_plain = type(value) is torch.Tensor and value.grad_fn is None and not vars(value)
        return (is_plain and self._scheduler.note_of(value)) or value


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Also inside tuples. Other containers may be shared with the module."""
    if type(value) is not tuple:
        return replace(value)
    items = tuple(_replaced(item, replace) for item in value)
    return value if all(new is old for new, old in zip(items, value, strict=True)) else items


def _buckets_in(attributes: dict[str, Any]) -> list[Bucket]:
    """Of the parameters among them, and of those that a module among them owns."""
    buckets: dict[Bucket, None] = {}
    for value in tree_leaves(attributes):
        for each in value.parameters(recurse=False) if isinstance(value, nn.Module) else [value]:
            if (found := lookup(each)) and found.bucket.plan.sharding.reshards:
                buckets[found.bucket] = None
    return [bucket for bucket in buckets if bucket.model is not None]
