"""The state of an open accumulation window."""

from collections.abc import Iterator

import torch

from zerocore.zero.accumulation import Accumulation
from zerocore.zero.bucket import Piece
from zerocore.zero.reduction import Reducer
from zerocore.zero.registry import Entry


def position_of(window: Accumulation) -> int:
    return (window.micro_steps - window._window_start) % window.steps


def resume(window: Accumulation, micro_steps: int, position: int) -> None:
    window.micro_steps, window._window_start = micro_steps, micro_steps - position


def held_gradients(reducer: Reducer) -> Iterator[tuple[Entry, torch.Tensor]]:
    for outbox in reducer._outboxes:
        plan = outbox.bucket.weights.plan
        for index, (entry, span) in enumerate(zip(plan.entries, plan.spans, strict=True)):
            if outbox.held is not None and outbox._contributed >> index & 1:
                yield entry, outbox.held[span.start : span.stop]


def hold_again(reducer: Reducer, piece: Piece, gradient: torch.Tensor) -> None:
    bucket, plan = piece.bucket, piece.bucket.weights.plan
    outbox = next(each for each in reducer._outboxes if each.bucket is bucket)
    if outbox.held is None:
        outbox.held = bucket.group.empty(plan.numel, bucket.gradient.dtype).zero_()
    span = plan.spans[piece.index]
    outbox.held[span.start : span.stop] = gradient
    outbox._contributed |= 1 << piece.index
