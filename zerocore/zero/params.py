"""What is known of each parameter, and the one lookup from a parameter to its state."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from zerocore.op_builder import SplitMaster
from zerocore.parallel.placement import Placement
from zerocore.parallel.tensor.splits import Split
from zerocore.zero.layout import overlap
from zerocore.zero.store import GRAD, MASTER, PARAM_COPY
from zerocore.zero.stored_view import StoredView

if TYPE_CHECKING:
    from zerocore.zero.bucket import Bucket

_MOST_BROADCASTS = 2  # For a parameter that spans more shards, one all-reduce is quicker.

# By the parameter's id. An attribute of the parameter would end up in every pickle of it.
_fragments: weakref.WeakValueDictionary[int, "Fragment"] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class ParamInfo:
    """One parameter. Its flat form is row-major, with a complex number as two reals."""

    parameter: nn.Parameter
    name: str
    shape: torch.Size
    dtype: torch.dtype
    placement: Placement
    aliases: tuple[str, ...] = ()  # Other names, if it is tied.
    group_index: int | None = None  # Its parameter group; None if it is not trained.
    unit: str | None = None  # The module that it is unsharded with; None if it stays unsharded.
    split: Split | None = None  # Set if it is this rank's part of a tensor-parallel one.

    @property
    def is_trained(self) -> bool:
        """Whether it has a gradient shard, master weights and optimizer state."""
        return self.group_index is not None

    @property
    def flat_dtype(self) -> torch.dtype:
        """The dtype of its flat form."""
        return self.dtype.to_real()

    @property
    def numel(self) -> int:
        """The length of its flat form."""
        return self.shape.numel() * (2 if self.dtype.is_complex else 1)

    def flatten(self, tensor: torch.Tensor) -> torch.Tensor:
        """The flat form of a tensor of this parameter's shape; a view where that is possible."""
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return real.reshape(-1)

    def unflatten(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of a flat form in this parameter's shape."""
        if self.dtype.is_complex:
            return torch.view_as_complex(flat.view(*self.shape, 2))
        return flat.view(self.shape)

    def is_like(self, value: Any) -> bool:
        """Whether `value` is an ordinary tensor with an element for each of this parameter's."""
        return (
            (type(value) is torch.Tensor or isinstance(value, StoredView))
            and value.layout == torch.strided
            and (value.shape, value.is_complex()) == (self.shape, self.dtype.is_complex)
        )


@dataclass(eq=False)
class Fragment:
    """The part of one parameter in this rank's optimizer shard. Each rank has one, maybe empty.

    Optimizers, the norm and checkpoints see only fragments, and so never see padding.
    """

    info: ParamInfo
    bucket: "Bucket"
    index: int  # Among the bucket's parameters.
    elements: slice  # Of the parameter's flat form.
    in_shard: slice  # The same elements, in the optimizer shard.
    #: The optimizer's: flat tensors as long as the fragment, and values that all ranks share.
    state: dict[str, Any] = field(default_factory=dict)
    is_restored: bool = False  # Whether it was given the state of earlier steps.

    @property
    def numel(self) -> int:
        return self.elements.stop - self.elements.start

    @property
    def stored_master(self) -> torch.Tensor | SplitMaster:
        """The weights that the optimizer updates, in fp32 or wider, as the store has them."""
        return self.bucket.store.master(self.index)

    @property
    def master(self) -> torch.Tensor:
        """The same as one tensor, which is a copy if they are split."""
        return joined(self.stored_master)

    @property
    def grad(self) -> torch.Tensor:
        """The reduced gradient. It means something only while `is_used`."""
        return self.bucket.store.fragments(GRAD)[self.index]

    @property
    def weight(self) -> torch.Tensor | None:
        """The weights that the optimizer must write beside a whole `master`, if separate."""
        store = self.bucket.store
        return store.fragments(PARAM_COPY)[self.index] if MASTER in store.declared else None

    @property
    def is_used(self) -> bool:
        """Whether any rank has produced a gradient for the parameter since the last update."""
        return bool(self.bucket.grad_shard.used >> self.index & 1)

    @property
    def has_state(self) -> bool:
        """Whether it has ever had a gradient, here or in the run that its state came from."""
        shard = self.bucket.grad_shard
        return self.is_restored or bool((shard.used | shard.used_before) >> self.index & 1)

    @property
    def copies(self) -> int:
        """How many ranks of the job have these same elements."""
        placement, sharding = self.info.placement, self.bucket.plan.sharding
        return len(placement.ranks) // sharding.optimizer_shards * placement.copies

    def is_per_element(self, value: Any) -> bool:
        """Whether a value of `state` has an element for each of the fragment's."""
        return isinstance(value, torch.Tensor) and value.shape == (self.numel,)

    def all_gather(self, own: torch.Tensor) -> torch.Tensor:
        """Join each rank's tensor for this fragment into one of the parameter's shape."""
        plan, group = self.bucket.plan, self.bucket.state_group
        span = plan.spans[self.index]
        full = torch.zeros(len(span), dtype=own.dtype, device=group.device)
        full[self.elements] = own
        if plan.sharding.optimizer_shards == 1:
            return self.info.unflatten(full)
        # Fragments are uneven, which a plain all-gather cannot take.
        if len(span) > _MOST_BROADCASTS * plan.optimizer_numel:
            group.all_reduce(full.view(torch.uint8)).wait()  # Each byte is 0 on all ranks but one.
        else:
            for rank, shard in zip(group.ranks, plan.optimizer_shards, strict=True):
                group.broadcast(full[overlap(span, shard)[0]], rank)
        return self.info.unflatten(full)


def joined(master: torch.Tensor | SplitMaster) -> torch.Tensor:
    """Master weights as one tensor, in fp32 or wider."""
    if isinstance(master, SplitMaster):
        return master.join()
    return master.float() if master.dtype is torch.bfloat16 else master


def lookup(parameter: torch.Tensor) -> Fragment | None:
    """The parameter's fragment, or None if it is in no bucket."""
    return _fragments.get(id(parameter))


def lookup_trained(parameter: torch.Tensor) -> Fragment | None:
    """The parameter's fragment, if an engine trains it."""
    fragment = lookup(parameter)
    return fragment if fragment and fragment.info.is_trained and fragment.bucket.model else None


def register(fragment: Fragment) -> None:
    """Have `lookup` find a fragment, for as long as its bucket lives."""
    _fragments[id(fragment.info.parameter)] = fragment


def unregister(fragment: Fragment) -> None:
    """Undo `register`."""
    del _fragments[id(fragment.info.parameter)]
