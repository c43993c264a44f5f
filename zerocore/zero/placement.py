"""Marking parameters that differ from rank to rank."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from zerocore.comm.world import ranks_of
from zerocore.errors import UsageError
from zerocore.zero.released import is_released

_MARK = "_zerocore_local"

RankSet = dist.ProcessGroup | Sequence[int] | None
Marked = TypeVar("Marked", nn.Module, torch.Tensor, Iterable[torch.Tensor])


@dataclass(frozen=True, eq=False)
class LocalMark:
    """The ranks that share a marked parameter, or a function that will tell."""

    group: RankSet | Callable[[], RankSet]

    def resolve(self, name: str, rank: int, data_parallel: tuple[int, ...]) -> tuple[int, ...]:
        """The global ranks that share this rank's copy."""
        group = self.group() if callable(self.group) else self.group
        if group is None:
            return (rank,)
        ranks = ranks_of(group) if isinstance(group, dist.ProcessGroup) else sorted(set(group))
        if rank not in ranks or not set(ranks) <= set(data_parallel):
            raise UsageError(
                f"On rank {rank}, {name} is marked local to ranks {list(ranks)}. Give each rank "
                f"the group that it is in, out of its data-parallel ranks {list(data_parallel)}."
            )
        return tuple(ranks)


def mark_local(
    module_or_parameters: Marked, group: RankSet | Callable[[], RankSet] = None
) -> Marked:
    """Declare that parameters differ by rank. Call it before `initialize`; it returns its argument.

    With no `group` each rank has its own, of any shape. Otherwise the group's members share one
    copy and shard it. `group` is a process group, a list of global ranks, or a function that
    returns either when `initialize` calls it.
    """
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
            raise UsageError(f"mark_local takes a module or parameters, not {type(target)}.")
        if is_released(target):
            raise UsageError(
                "mark_local came too late: the parameter is already sharded across all ranks. "
                "Mark it before `initialize`, and build it outside zero.Init or in a nested "
                "`with zero.Init(enabled=False)`."
            )
    mark = LocalMark(group)
    for target in targets:
        setattr(target, _MARK, mark)
    return module_or_parameters


def mark_of(target: nn.Module | torch.Tensor) -> LocalMark | None:
    """The mark that was put on this very object."""
    return vars(target).get(_MARK)


def find_marks(model: nn.Module) -> dict[int, LocalMark]:
    """The mark of each local parameter, by its id. The innermost mark wins."""
    marks = {}
    for module in model.modules():
        if mark := mark_of(module):
            marks.update(dict.fromkeys(map(id, module.parameters()), mark))
    marks.update({id(p): mark for p in model.parameters() if (mark := mark_of(p))})
    return marks
