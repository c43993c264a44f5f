"""`mark_local`: declaring parameters and buffers that differ from rank to rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from zerocore.comm.world import ranks_of
from zerocore.errors import UsageError
from zerocore.parallel.placement import LocalMark, RankSet, mark_buffers
from zerocore.zero.stage3.sharded_param import is_sharded

Marked = TypeVar("Marked", nn.Module, torch.Tensor, Iterable[torch.Tensor])


def mark_local(
    module_or_parameters: Marked,
    group: RankSet | Callable[[], RankSet] = None,
    *,
    only_buffers: bool = False,
) -> Marked:
    """Declare that parameters differ by rank. Call it before `initialize`; it returns its argument.

    With no `group` each rank has its own, of any shape. Otherwise the group's members share one
    copy and shard it. `group` is a process group, a list of global ranks, or a function that
    returns either when `initialize` calls it.

    Each rank keeps its own buffers in a marked module. With `only_buffers` that is all, and the
    module's parameters stay shared.
    """
    if only_buffers:
        if group is not None or not isinstance(module_or_parameters, nn.Module):
            raise UsageError("mark_local(only_buffers=True) takes a module, and no group.")
        mark_buffers(module_or_parameters)
        return module_or_parameters
    if isinstance(group, dist.ProcessGroup):
        group = ranks_of(group)  # A process group would stop the model from being copied.
    elif not (group is None or callable(group) or isinstance(group, Sequence)):
        raise UsageError(
            f"mark_local got {group!r} as its group. Pass a process group that this rank is in, "
            "a list of global ranks, or a function that returns either."
        )

    targets: list[nn.Module | torch.Tensor]
    if isinstance(module_or_parameters, nn.Module):
        # The module's mark outlives `copy.deepcopy`, which drops a parameter's attributes.
        targets = [module_or_parameters, *module_or_parameters.parameters()]
    elif isinstance(module_or_parameters, torch.Tensor):
        targets = [module_or_parameters]
    else:
        targets = list(module_or_parameters)
    for target in targets:
        if not isinstance(target, nn.Module | nn.Parameter):
            raise UsageError(
                f"mark_local takes a module or parameters, not {type(target)}. For a buffer, pass "
                "its module and only_buffers=True."
            )
        if is_sharded(target):
            raise UsageError(
                "mark_local came too late: the parameter is already sharded across all ranks. "
                "Mark it before `initialize`, and build it outside zero.Init or in a nested "
                "`with zero.Init(enabled=False)`."
            )
    mark = LocalMark(group)
    for target in targets:
        mark.put_on(target)
    return module_or_parameters
