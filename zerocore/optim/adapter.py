"""Running an element-wise optimizer's own `step` on this rank's fragments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import optim

from zerocore.op_builder import ops_for
from zerocore.optim.adam import give_step_as_tensor
from zerocore.zero.optimizer import ShardOptimizer, writing_masters
from zerocore.zero.params import Fragment


class Piece(NamedTuple):
    """A fragment, or a part of one, in the form that the optimizer steps."""

    master: torch.Tensor
    grad: torch.Tensor
    state: dict[str, Any]


class ElementwiseAdapter(ShardOptimizer):
    """Lends the flat fragments to the optimizer for the length of its `step`."""

    def update(self, multiplier: float) -> None:
        keeps = self.model.has_step_hooks  # One may read the gradients afterwards.
        pieces = {
            each: Piece(each.master, each.grad.to(each.master.dtype, copy=keeps), each.state)
            for each in self.model.used_fragments()
        }
        if pieces:
            with writing_masters(b for b in self.model.trained_buckets if b.grad_shard.used):
                self.step_pieces(pieces, multiplier)

    def step_pieces(self, pieces: dict[Fragment, Piece], multiplier: float) -> None:
        """One call of the optimizer's `step`. It scales the gradients in place."""
        if multiplier != 1:
            gradients = [piece.grad for piece in pieces.values()]
            ops_for(gradients[0].device).scale(gradients, multiplier)

        stand_ins, states = {}, {}
        for fragment, piece in pieces.items():
            stand_ins[fragment] = stand_in = piece.master.detach()
            stand_in.grad = piece.grad
            states[stand_in] = self._state_of(piece)
        groups = [[stand_ins[fragment] for fragment in each] for _, each in self.by_group(pieces)]
        with _lent(self.source, groups, states):
            self.source.step()

    def _state_of(self, piece: Piece) -> dict[str, Any]:
        state = piece.state
        if not state and isinstance(self.source, optim.Adagrad):
            # Some versions of torch make this state only in the constructor.
            start = self.source.defaults["initial_accumulator_value"]
            state.update(step=torch.tensor(0.0), sum=torch.full_like(piece.master, start))
        give_step_as_tensor(self.source, state)
        return state


@contextmanager
def _lent(
    optimizer: optim.Optimizer,
    tensors_by_group: Sequence[list[torch.Tensor]],
    states: dict[torch.Tensor, dict[str, Any]],
) -> Iterator[None]:
    own_tensors, own_state = [group["params"] for group in optimizer.param_groups], optimizer.state
    for group, tensors in zip(optimizer.param_groups, tensors_by_group, strict=True):
        group["params"] = tensors
    optimizer.state = defaultdict(dict, states)
    try:
        yield
    finally:
        optimizer.state = own_state
        for group, tensors in zip(optimizer.param_groups, own_tensors, strict=True):
            group["params"] = tensors
