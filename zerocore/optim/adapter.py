"""Running an element-wise optimizer's own `step` on this rank's fragments."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import optim

from zerocore.op_builder import ops_for
from zerocore.optim.adam import give_step_as_tensor
from zerocore.zero.optimizer import ShardOptimizer, writing_masters
from zerocore.zero.params import Fragment


class ElementwiseAdapter(ShardOptimizer):
    """Lends the flat fragments to the optimizer for the length of its `step`."""

    def update(self, multiplier: float) -> None:
        by_group = [fragments for _, fragments in self.by_group(self.model.used_fragments())]
        everything = [fragment for fragments in by_group for fragment in fragments]
        if not everything:
            return
        keeps = self.model.has_step_hooks  # One may read the gradients afterwards.
        gradients = [each.grad.to(each.master.dtype, copy=keeps) for each in everything]
        if multiplier != 1:
            ops_for(gradients[0].device).scale(gradients, multiplier)

        stand_ins, states = {}, {}
        for fragment, gradient in zip(everything, gradients, strict=True):
            stand_ins[fragment] = stand_in = fragment.master.detach()
            stand_in.grad = gradient
            states[stand_in] = self._state_of(fragment)
        groups = [[stand_ins[fragment] for fragment in each] for each in by_group]
        used = (bucket for bucket in self.model.trained_buckets if bucket.grad_shard.used)
        with writing_masters(used), _lent(self.source, groups, states):
            self.source.step()

    def _state_of(self, fragment: Fragment) -> dict[str, Any]:
        state = fragment.state
        if not state and isinstance(self.source, optim.Adagrad):
            # Some versions of torch make this state only in the constructor.
            start = self.source.defaults["initial_accumulator_value"]
            state.update(step=torch.tensor(0.0), sum=torch.full_like(fragment.master, start))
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
