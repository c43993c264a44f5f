"""The hooks of the script's optimizer: running its own, and adding those that guard it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch

from zerocore.errors import UsageError
from zerocore.optim import state_dicts
from zerocore.torch_internals import can_have_hooks, mark_as_stepped, step_hooks
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.state_view import StateView, plain_state


def guard(source: torch.optim.Optimizer, undo: ExitStack) -> None:
    """Keep the script from the calls that would go past the engine."""
    if not can_have_hooks(source):
        missing: dict[str, Any] = {"defaults": {}, "state": defaultdict(dict)}
        made = {name: value for name, value in missing.items() if not hasattr(source, name)}
        torch.optim.Optimizer.__setstate__(source, made)
    mark_as_stepped(source)
    undo.enter_context(source.register_step_pre_hook(forbid_direct_step))
    state_dicts.install(source, undo)
    undo.callback(_remove_view, source)


@contextmanager
def stepping(optimizer: ShardOptimizer, multiplier: float) -> Iterator[None]:
    """A block that counts as one call of `step`. Its hooks see current weights and gradients."""
    source, model, hooks = optimizer.source, optimizer.model, step_hooks(optimizer.source)
    before, after = optimizer.script_hooks()

    def run(chosen: list[Callable[..., Any]]) -> None:
        for hook in chosen:
            hook(source, (source,), {})
        model.reducer.flush()
        model.order.barrier("step")  # A peer's hook may be reading this rank's shards.
        model.reducer.drain()

    if model.has_step_hooks:
        model.reducer.show_clipped(multiplier)
        run(before)
        model.adopt_edits()
    state_dicts.check_share(source, source.param_groups)  # Some classes load without hooks.
    optimizer.adopt_state_edits()
    silenced = [dict(each) for each in hooks]
    for each in hooks:
        each.clear()
    try:
        yield
    finally:
        for each, contents in zip(hooks, silenced, strict=True):
            each.update(contents)
        optimizer.show_state()
    if model.has_step_hooks:
        run(after)


def forbid_direct_step(*_: Any) -> NoReturn:
    """A step hook. Like any other, it is silenced while the engine steps."""
    raise UsageError(
        "The engine steps this optimizer, after it has reduced, checked and clipped the gradients. "
        "Call engine.step(), or step the optimizer that `initialize` returned."
    )


def _remove_view(source: torch.optim.Optimizer) -> None:
    if isinstance(source.state, StateView):
        source.state = plain_state(source)
