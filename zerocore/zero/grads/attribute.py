"""Intercepting `parameter.grad`.

Note [The grad property]
------------------------
Autograd's own `.grad` is empty once a gradient has left for its reduce-scatter. To put something
back after each backward would cost every script time for each parameter. So while an engine trains,
`nn.Parameter.grad` is a property, which asks the parameter's owner. Autograd does not pass through
it, and hooks and other models' parameters get autograd's own. So does the compiler when it inspects
its inputs, but compiled code that uses `.grad` breaks its graph there.
"""

import inspect
import sys
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import nn

from zerocore.torch_internals import (
    break_graph_if_tracing,
    get_grad,
    is_being_compiled,
    module_conversion,
    never_a_graph,
    set_grad,
)
from zerocore.zero.backward import backward_pass

# Two kinds of caller are not the script looking, and have no hook. `zero_grad` must not act in the
# middle of a window, and `Module.to` must not need the peers.
_CONVERT = module_conversion.__code__
_ZERO_GRAD = {
    inspect.unwrap(kind.zero_grad).__code__ for kind in (nn.Module, torch.optim.Optimizer)
}


class GradientOwner(Protocol):
    """What answers for some parameters' `.grad`."""

    def get(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """What the script sees."""

    def set(self, parameter: nn.Parameter, value: torch.Tensor | None) -> None:
        """Follow an assignment."""

    def zero_grad(self, parameter: nn.Parameter) -> None:
        """Drop the gradient, if `engine.zero_grad` would."""


_owners: weakref.WeakValueDictionary[int, GradientOwner] = weakref.WeakValueDictionary()


def claim(parameters: Iterable[nn.Parameter], owner: GradientOwner) -> None:
    """Have `owner`, which keeps these parameters alive, answer for them and for no others."""
    for key in [key for key, each in _owners.items() if each is owner]:
        del _owners[key]
    _owners.update(dict.fromkeys(map(id, parameters), owner))
    if _owners:
        nn.Parameter.grad = _GRAD  # type: ignore[assignment]
    elif "grad" in vars(nn.Parameter):
        del nn.Parameter.grad


def is_claimed_by(parameter: nn.Parameter, owner: GradientOwner) -> bool:
    """Whether no other owner has claimed it since."""
    return _owners.get(id(parameter)) is owner


def _owner_of(parameter: nn.Parameter) -> GradientOwner | None:
    return None if backward_pass.is_running else _owners.get(id(parameter))


@never_a_graph()
def _get(parameter: nn.Parameter) -> torch.Tensor | None:
    if (owner := _owner_of(parameter)) is None or (caller := sys._getframe(1).f_code) is _CONVERT:
        return get_grad(parameter)
    if is_being_compiled():
        break_graph_if_tracing(caller, "An engine's gradients cannot be part of a graph.")
        return get_grad(parameter)
    if caller in _ZERO_GRAD:
        owner.zero_grad(parameter)
        return None
    return owner.get(parameter)


@never_a_graph()
def _set(parameter: nn.Parameter, value: torch.Tensor | None = None) -> None:
    if (owner := _owner_of(parameter)) is None or is_being_compiled():
        set_grad(parameter, value)
    else:
        owner.set(parameter, value)


_GRAD = property(_get, _set, _set)
