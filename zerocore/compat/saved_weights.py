"""`ds_status` on a weight in `ctx.saved_tensors`, which TRL's fused losses read in backward.

Stage 3 saves weights through a hook, so autograd hands them back whole, but as new tensors without
attributes. So a context remembers which of its tensors were stage 3 parameters.
"""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from zerocore.torch_internals import never_a_graph
from zerocore.zero.params import lookup
from zerocore.zero.stage3.sharded_param import ZeroParamStatus

_POSITIONS = "_zerocore_weights"


@functools.cache
def mark_saved_weights() -> None:
    """From now on, in the contexts of all autograd Functions."""
    base: Any = BackwardCFunction
    save, saved = base.save_for_backward, base.saved_tensors

    @never_a_graph()
    def save_for_backward(ctx: Any, *tensors: torch.Tensor) -> None:
        save(ctx, *tensors)
        found = enumerate(map(lookup, tensors))
        vars(ctx)[_POSITIONS] = [i for i, each in found if each and each.bucket.plan.stage == 3]

    @never_a_graph()
    def saved_tensors(ctx: Any) -> tuple[torch.Tensor, ...]:
        tensors = saved.__get__(ctx)
        for index in vars(ctx).get(_POSITIONS, ()):
            vars(tensors[index]).setdefault("ds_status", ZeroParamStatus.AVAILABLE)
        return tensors

    base.save_for_backward, base.saved_tensors = save_for_backward, property(saved_tensors)
