"""Where one parameter lies on the mesh."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import nn

from zerocore.comm.world import Ranks, ranks_of
from zerocore.config import Config
from zerocore.errors import UsageError
from zerocore.parallel.mesh import Mesh

_MARK, _BUFFERS_MARK = "_zerocore_local", "_zerocore_local_buffers"
_MEGATRON_SPLIT_MARKS = ("tensor_model_parallel", "model_parallel")

RankSet = dist.ProcessGroup | Sequence[int] | None


@dataclass(frozen=True)
class Placement:
    """Parameters with equal placements may share a bucket."""

    ranks: Ranks  # They hold the same values, sum their gradients, and shard them.
    param_shards: int  # Into how many parts stage 3 cuts the weights. It divides their number.
    divisor: int = 1  # Of the gradients' sum.
    is_local: bool = False
    #: How many model-parallel ranks hold the same values. The norm counts them once.
    copies: int = field(default=1, compare=False)
    groups: int = 1  # Of consecutive ranks, each with all of the state, under MiCS.


@dataclass(frozen=True, eq=False)
class LocalMark:
    """The ranks that share a parameter under `mark_local`, or a function that will tell."""

    group: RankSet | Callable[[], RankSet]

    def put_on(self, target: nn.Module | torch.Tensor) -> None:
        """Mark a parameter, or all those of a module."""
        setattr(target, _MARK, self)

    def resolve(self, name: str, mesh: Mesh) -> Ranks:
        """The global ranks that share this rank's copy."""
        group = self.group() if callable(self.group) else self.group
        if group is None:
            return (mesh.rank,)
        ranks = ranks_of(group) if isinstance(group, dist.ProcessGroup) else sorted(set(group))
        if mesh.rank not in ranks or not set(ranks) <= set(mesh.shard):
            raise UsageError(
                f"On rank {mesh.rank}, {name} is marked local to ranks {list(ranks)}. Give each "
                f"rank the group that it is in, out of its data-parallel ranks {list(mesh.shard)}."
            )
        return tuple(ranks)


class Placer:
    """Gives one engine's parameters their placements. It calls a mark's function only once."""

    def __init__(self, mesh: Mesh, config: Config) -> None:
        self._mesh = mesh
        groups = len(mesh.shard) // mesh.optimizer_shards(config)
        self._shared = Placement(
            mesh.shard, mesh.param_shards(config), len(mesh.batch), groups=groups
        )
        self._replicated = replace(self._shared, copies=mesh.tensor_parallel_size)
        self._local_divisor = len(mesh.batch) if config.scale_local_gradients else 1
        self._local: dict[LocalMark, Placement] = {}

    def place(
        self, parameter: nn.Parameter, name: str, marks: Mapping[int, LocalMark], is_split: bool
    ) -> Placement:
        """`marks` is what `find_marks` gave for the model."""
        if mark := marks.get(id(parameter)) or mark_of(parameter):
            if mark not in self._local:
                ranks = mark.resolve(name, self._mesh)
                self._local[mark] = Placement(ranks, len(ranks), self._local_divisor, is_local=True)
            return self._local[mark]
        is_split |= any(getattr(parameter, each, False) for each in _MEGATRON_SPLIT_MARKS)
        return self._shared if is_split else self._replicated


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


def mark_buffers(module: nn.Module) -> None:
    """Let the buffers of a module and its submodules differ by rank, but not their parameters."""
    setattr(module, _BUFFERS_MARK, True)


def modules_with_local_buffers(model: nn.Module) -> set[nn.Module]:
    """Those that have either mark, and all inside them."""
    marked = (each for each in model.modules() if mark_of(each) or _BUFFERS_MARK in vars(each))
    return {inner for module in marked for inner in module.modules()}
