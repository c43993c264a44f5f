"""The global gradient norm, measured from the buffers that the optimizer is about to read."""

import math
from collections import defaultdict

import torch

from zerocore.interrupts import interrupts
from zerocore.op_builder import ops_for
from zerocore.zero.disk.agreement import failing_together
from zerocore.zero.disk.tiles import sum_squares_on_disk
from zerocore.zero.model import ShardedModel
from zerocore.zero.store import Tier


def global_norm(model: ShardedModel) -> float:
    """The L2 norm of the loss-scaled gradient, with the same bits on every rank. Collective."""
    control = model.mesh.control("step")
    on_disk = model.optimizer_tier is Tier.DISK
    with failing_together(control, model.uses_disk):
        own = sum_squares_on_disk(model) if on_disk else _sum_squares(model)
        model.check_disk()
    # This is also the step's one round among all of the model's ranks; see Note [Signals].
    total, interrupts.is_on_all_ranks = control.sum_and_all(own, interrupts.is_pending)
    return math.sqrt(total)


def _sum_squares(model: ShardedModel) -> float:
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
    return torch.stack(shares).sum().item() if shares else 0.0
