"""Showing an optimizer its own parameter objects, with the master weights for their contents.

Note [Loans]
------------
An optimizer may know a parameter by its identity: in its state, in a table, or in an inner
optimizer's groups. So it gets the script's own objects, with their attributes. For the length of
the call those that this rank owns hold the fp32 master weights and gradient. The rest are left out
of the groups, since some optimizers expect a gradient on each. But one that may go by a parameter's
position finds them all, the rest with no gradient and no memory.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from zerocore.optim.kinds import names_in, names_used_by, own_methods
from zerocore.optim.whole.family import Family
from zerocore.torch_internals import replaced_step, swap_contents
from zerocore.zero.interception import set_mixin
from zerocore.zero.params import Fragment

_POSITIONAL = {"enumerate", "index", "range", "zip"}


class _Lent(torch.Tensor):
    """These are torch's own, whatever the engine makes of them on parameters at other times."""

    data, grad = torch.Tensor.data, torch.Tensor.grad


def may_use_positions(family: Family, method: str) -> bool:
    """Whether it, or a method that it calls, could count the parameters of a group."""
    methods = [each for member in family.members.values() for each in own_methods(member)]
    # torch's own zip only lists that they have made.
    unread = [each for each in methods if not each[1].__module__.startswith("torch.optim")]
    names = {method}
    for step in filter(None, map(replaced_step, family.members.values())):
        names |= names_in(step.__code__) if hasattr(step, "__code__") else _POSITIONAL
    while called := [each for each in unread if each[0] in names]:
        unread = [each for each in unread if each not in called]
        names = names.union(*(names_used_by(function) for _, function in called))
    return bool(names & _POSITIONAL)


def absent(fragments: list[Fragment]) -> dict[Fragment, torch.Tensor]:
    """The contents of other ranks' parameters. They take no memory, and read as NaN."""

    @functools.cache
    def nan(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        return torch.full((), torch.nan, dtype=wide, device=device)

    return {f: nan(f.info.dtype, f.master.device).expand(f.info.shape).data for f in fragments}


@contextmanager
def lent(
    family: Family, contents: Mapping[nn.Parameter, torch.Tensor], shown: set[int] | None
) -> Iterator[None]:
    """See Note [Loans]. The groups list the parameters whose ids are `shown`, or else all.

    Afterwards each of `contents` is what the optimizer has made of it, even through `.data`.
    """
    torch.clear_autocast_cache()  # It refers to the contents that are about to leave.
    with ExitStack() as undo:
        for parameter, tensor in contents.items():
            undo.callback(setattr, parameter, "__class__", type(parameter))
            set_mixin(parameter, _Lent)
            swap_contents(parameter, tensor.requires_grad_(parameter.requires_grad))
            undo.callback(swap_contents, parameter, tensor)
        if shown is not None:
            for group in family.groups().values():
                _narrow(group, shown, undo)
        yield


def _narrow(group: dict[str, Any], shown: set[int], undo: ExitStack) -> None:
    keeps = [id(each) in shown or not isinstance(each, nn.Parameter) for each in group["params"]]
    for key in group.keys() & {"params", "param_names"}:
        undo.callback(group.__setitem__, key, group[key])
        group[key] = list(itertools.compress(group[key], keeps))
