"""A bucket's training state: the master copy and gradient of the elements that this rank owns."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from zerocore.comm.group import Group, Transfer
from zerocore.op_builder import Part, Probe, ops_for
from zerocore.zero.layout import overlap
from zerocore.zero.registry import Entry
from zerocore.zero.weights import Weights

_pieces: weakref.WeakValueDictionary[int, "Piece"] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Piece:
    """The part of one trained parameter that this rank owns. Every rank has one; it may be empty.

    Optimizers, the norm and checkpoints see only pieces, and so never see padding.
    """

    entry: Entry
    bucket: "Bucket"
    index: int  # Among the bucket's entries.
    elements: slice  # Of the parameter's flat form.
    in_bucket: slice  # The same elements, in the bucket's owned range.
    copies: int  # How many ranks of the job own these same elements.
    master: torch.Tensor = field(init=False)
    gradient: torch.Tensor = field(init=False)
    weight: torch.Tensor | None = field(init=False)  # The 16-bit copy to write, if there is one.
    #: The optimizer's: flat tensors as long as the piece, and values that all ranks share.
    state: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.take_views()

    def take_views(self) -> None:
        """Slice the bucket's buffers."""
        bucket = self.bucket
        self.master, self.gradient = bucket.master[self.in_bucket], bucket.gradient[self.in_bucket]
        has_copy = bucket.master is not bucket.updated_weights
        self.weight = bucket.updated_weights[self.in_bucket] if has_copy else None

    @property
    def is_used(self) -> bool:
        """Whether any rank has produced a gradient for the parameter since the last update."""
        return bool(self.bucket.used >> self.index & 1)

    def is_per_element(self, value: Any) -> bool:
        """Whether a value of `state` has an element for each of the piece's."""
        return isinstance(value, torch.Tensor) and value.shape == self.master.shape

    def adopt_weight_edits(self) -> None:
        """Where the script has changed the 16-bit weight in place, make the master follow."""
        if self.weight is not None:
            adopt_edits(self.master, self.weight)

    def write_weight(self) -> None:
        """Bring the 16-bit weight up to date with the master."""
        if self.weight is not None:
            self.weight.copy_(self.master)

    def assemble(self, own: torch.Tensor) -> torch.Tensor:
        """Join each rank's tensor for this piece into one of the parameter's shape. Collective."""
        bucket = self.bucket
        span = bucket.weights.plan.spans[self.index]
        full = torch.empty(len(span), dtype=own.dtype, device=bucket.group.device)
        full[self.elements] = own
        if bucket.weights.plan.sharding.state_shards > 1:
            for rank, owned in zip(bucket.group.ranks, bucket.owned_ranges, strict=True):
                bucket.group.broadcast(full[overlap(span, owned)[0]], rank)
        return self.entry.unflatten(full)


class Bucket:
    """The owned range of trained `weights`; see Note [Three ranges]."""

    def __init__(
        self,
        weights: Weights,
        refresh_group: Group,
        gradient_dtype: torch.dtype | None,
        model_parallel_copies: Sequence[int],
    ) -> None:
        plan = weights.plan
        self.weights = weights
        self.group = group = weights.sharers
        self.refresh_group = refresh_group
        self.refresh_locations: Mapping[int, Any] = {}
        self.owned_ranges = [plan.sharding.owned(plan.numel, rank) for rank in group.ranks]
        self.owned_weights = self._owned_part_of_kept()

        #: A bit for each entry that has a gradient. While it is 0, `gradient` holds nothing.
        self.used = 0
        self._is_empty = True
        self._sent_probes: list[Probe] = []
        self._allocate(gradient_dtype or plan.master_dtype)

        replicas = group.size // plan.sharding.state_shards
        self.pieces: list[Piece] = []
        for index, (entry, span) in enumerate(zip(plan.entries, plan.spans, strict=True)):
            here, elements = overlap(self.owned_ranges[group.index], span)
            copies = replicas * model_parallel_copies[index]
            self.pieces.append(Piece(entry, self, index, elements, here, copies))
            _pieces[id(entry.parameter)] = self.pieces[-1]

    def _allocate(self, gradient_dtype: torch.dtype) -> None:
        self.updated_weights = self.owned_weights  # What the optimizer writes.
        self.master = self.updated_weights.to(self.weights.plan.master_dtype)
        self.gradient = torch.empty_like(self.master, dtype=gradient_dtype)

    def _owned_part_of_kept(self) -> torch.Tensor:
        owned = self.owned_ranges[self.group.index]
        return self.weights.kept[overlap(self.weights.kept_range, owned)[0]]

    def follow_moved_buffers(self) -> None:
        """Point all views at `weights.kept`, `master` and `gradient` as they are now."""
        old, self.owned_weights = self.owned_weights, self._owned_part_of_kept()
        if self.master is old:
            self.master = self.owned_weights
        if self.updated_weights is old:
            self.updated_weights = self.owned_weights
        for piece in self.pieces:
            piece.take_views()

    def add_gradient(self, parts: Sequence[Part]) -> None:
        """Add reduced gradients, each as long as the owned range."""
        ops = ops_for(self.gradient.device)
        self.note_sent(ops.accumulate(self.gradient, parts, self._is_empty))
        self._is_empty = False

    def finish_gradient(self) -> None:
        """Wait until `gradient` has all that was added."""

    def settle(self) -> None:
        """Let the optimizer see what the script has done to the parameters."""
        self.weights.settle()

    def start_publishing(self) -> None:
        """Say that the optimizer has written this bucket's weights, so that they may travel."""

    def finish_publishing(self) -> None:
        """Have `owned_weights` hold what the optimizer wrote."""

    def mark_used(self, index: int) -> None:
        """Give an unused parameter a gradient of zeros, for the script to edit."""
        if self._is_empty:
            self.gradient.zero_()
            self._is_empty = False
        self.used |= 1 << index

    def clear_gradient(self) -> None:
        """Forget the gradient. The next addition overwrites it, which saves a pass."""
        self.finish_gradient()
        self.used = 0
        self._is_empty = True
        self._sent_probes.clear()

    def note_sent(self, probe: Probe) -> None:
        """Keep evidence of this rank's own gradients, since a sum cannot tell whose NaN it was."""
        self._sent_probes.append(probe)

    def sent_non_finite(self) -> bool:
        """Whether this rank has contributed an Inf or a NaN. Waits for the device."""
        return not all(map(math.isfinite, self._sent_probes))

    def start_refresh(self) -> Transfer:
        """Complete the kept weights with the parts that other ranks have updated."""
        kept = self.weights.kept
        return self.refresh_group.start_gather(kept, self.owned_weights, self.refresh_locations)

    def used_pieces(self) -> Iterator[Piece]:
        """The pieces that have a gradient."""
        return (piece for piece in self.pieces if self.used >> piece.index & 1)

    def close(self) -> None:
        """Let go of the training state."""
        for piece in self.pieces:
            _pieces.pop(id(piece.entry.parameter), None)
        self.pieces.clear()


def adopt_edits(master: torch.Tensor, weight: torch.Tensor) -> None:
    """Set `master` to `weight` wherever it no longer rounds to it."""
    weight = weight.to(master.device)  # `offload_states` may have parted them.
    rounded = master.to(weight.dtype)
    # Edits are rare and `where` is slow on the host. On a device the test would be a wait.
    if master.device.type != "cpu" or not torch.equal(weight, rounded):
        torch.where(weight != rounded, weight, master, out=master)


def piece_of(parameter: torch.Tensor) -> Piece | None:
    """This rank's piece of a parameter, or None if no engine trains it."""
    return _pieces.get(id(parameter))
