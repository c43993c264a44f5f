"""Parameters that hold one rank's part of a DTensor.

Note [Local parts]
------------------
Buckets, optimizers and checkpoints work on plain tensors. So the parameter of a split layer is an
ordinary one with this rank's part, and the module shows it as a DTensor only during its own call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:  # torch's module takes a second to import.
    from torch.distributed.device_mesh import DeviceMesh

_SPLITS, _REQUEST = "_zerocore_splits", "_zerocore_tensor_parallel_size"


@dataclass(frozen=True)
class Split:
    """How a whole tensor is cut among the ranks of `mesh`, as by `torch.chunk`."""

    mesh: "DeviceMesh"
    shape: torch.Size
    dim: int | None  # None: each rank has all of it.
    sums_gradient: bool = False  # Whether its module sees a plain tensor, and only some heads.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        return self

    @property
    def sizes(self) -> tuple[int, ...]:
        """The length of each rank's part along `dim`."""
        length, ranks = self.shape[self.dim or 0], self.mesh.size()
        most = -(-length // ranks)
        return tuple(max(0, min(most, length - rank * most)) for rank in range(ranks))

    @property
    def index(self) -> int:
        """Which part this rank has."""
        return self.mesh.get_local_rank()

    def cut(self, whole: Tensor) -> Tensor:
        """A view of this rank's part."""
        return whole if self.dim is None else whole.split(self.sizes, self.dim)[self.index]

    def own_part(self, value: Any) -> Any:
        """The same of a whole tensor or a DTensor. Anything else stays as it is."""
        if is_distributed(value):
            return value.to_local()
        return self.cut(value) if isinstance(value, Tensor) and value.shape == self.shape else value

    def distribute(self, part: Tensor) -> Any:
        """The DTensor of which `part` is this rank's. Gradients pass through."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placement = Replicate() if self.dim is None else Shard(self.dim)
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(part, self.mesh, [placement], shape=self.shape, stride=stride)

    def join(self, part: Tensor) -> Tensor:
        """The whole tensor. Collective over the mesh."""
        return part if self.dim is None else self.distribute(part).full_tensor()


def is_distributed(tensor: Any) -> bool:
    """Whether it is a DTensor."""
    return hasattr(type(tensor), "to_local")


def taken_apart(tensor: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A DTensor's local part, and a function that makes it again from that."""
    layout = {"shape": tensor.shape, "stride": tensor.stride(), "placements": tensor.placements}
    with torch.no_grad():
        part = tensor.to_local()
    return part, partial(type(tensor).from_local, device_mesh=tensor.device_mesh, **layout)


def splits_of(module: nn.Module) -> dict[str, Split]:
    """Those of a module's own parameters, by name."""
    return vars(module).get(_SPLITS, {})


def find_splits(model: nn.Module) -> dict[int, Split]:
    """Those of all parameters, by id."""
    return {
        id(parameter): splits[name]
        for module in model.modules()
        if (splits := splits_of(module))
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if name in splits
    }


def show_as_distributed(module: nn.Module, splits: dict[str, Split]) -> None:
    """See Note [Local parts]."""
    setattr(module, _SPLITS, splits)
    module.register_forward_pre_hook(_show)
    module.register_forward_hook(_hide, always_call=True)
    module.register_state_dict_post_hook(_distribute_values)
    module.register_load_state_dict_pre_hook(_cut_values)


def request_size(model: nn.Module, size: int) -> None:
    """Have `initialize` split this model among so many ranks."""
    setattr(model, _REQUEST, size)


def requested_size(model: nn.Module | None) -> int:
    """Among how many ranks the model is split, or is to be."""
    for module in model.modules() if model is not None else ():
        if _REQUEST in vars(module):
            return vars(module)[_REQUEST]
        for split in splits_of(module).values():
            return split.mesh.size()
        for parameter in filter(is_distributed, module.parameters(recurse=False)):
            return parameter.device_mesh.size()  # type: ignore[attr-defined]
    return 1


def _show(module: nn.Module, args: Any) -> None:
    from torch.distributed.tensor import Partial

    _hide(module)
    for name, split in splits_of(module).items():
        parameter = getattr(module, name)
        shown = split.distribute(parameter.view_as(parameter))  # The view unshards it at stage 3.
        vars(module)[name] = (
            shown.to_local(grad_placements=[Partial()]) if split.sums_gradient else shown
        )


def _hide(module: nn.Module, *_: Any) -> None:
    for name in splits_of(module):
        vars(module).pop(name, None)


def _distribute_values(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """As in PyTorch, so that no part is mistaken for the whole."""
    for name, split in splits_of(module).items():
        value = state.get(prefix + name)
        if split.dim is not None and type(value) is Tensor:
            state[prefix + name] = split.distribute(value)


def _cut_values(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, split in splits_of(module).items():
        if prefix + name in state:
            state[prefix + name] = split.own_part(state[prefix + name])
