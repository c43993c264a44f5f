"""The global gradient norm, measured from the buffers that the optimizer is about to read."""

import math
from collections import defaultdict

import torch

from zerocore.interrupts import interrupts
from zerocore.op_builder import ops_for
from zerocore.zero.model import ShardedModel


def global_norm(model: ShardedModel) -> float:
    """The L2 norm of the loss-scaled gradient, with the same bits on every rank. Collective."""
    # Ranks that hold the same elements each count their share of them, so that an Inf on any
    # one of them reaches all.
    by_copies: dict[int, list[torch.Tensor]] = defaultdict(list)
    for fragment in model.used_fragments():
        by_copies[fragment.copies].append(fragment.grad)
    shares = [
        ops_for(gradients[0].device).sum_squares(gradients) / copies
        for copies, gradients in by_copies.items()
    ]
    # The step's one wait for the device.
    own = torch.stack(shares).sum().item() if shares else 0.0
    # This is also the step's one round among all of the model's ranks; see Note [Signals].
    control = model.mesh.control("step")
    total, interrupts.is_on_all_ranks = control.sum_and_all(own, interrupts.is_pending)
    return math.sqrt(total)
