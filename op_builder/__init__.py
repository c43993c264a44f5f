"""The ops on the step's hot path, and the builders that choose and compile them."""

import functools

import torch

from zerocore.op_builder import reference
from zerocore.op_builder.interface import AdamSegment, AdamSettings, Ops

__all__ = ["AdamSegment", "AdamSettings", "Ops", "ops_for"]


@functools.cache
def ops_for(device: torch.device) -> Ops:
    sum_squares = functools.partial(reference.sum_squares, device=device)
    return Ops(sum_squares, reference.scale, reference.adam, reference.accumulate)
