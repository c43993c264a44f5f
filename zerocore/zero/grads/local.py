"""A bucket's gradients on this rank, from `.grad` until their reduce-scatter."""

from collections.abc import Iterable, Iterator

import torch

from zerocore.accelerator import get_accelerator
from zerocore.comm.gradient_buffer import GradientBuffer
from zerocore.op_builder import ops_for
from zerocore.torch_internals import as_plain_tensors, get_grad, set_grad
from zerocore.zero.grads.shard import GradientShard
from zerocore.zero.params import ParamInfo
from zerocore.zero.plan import BucketPlan


class LocalGradients:
    """They go into the gradient buffer, or at stages 0 and 1 first into a *local sum*."""

    def __init__(
        self, plan: BucketPlan, buffer: GradientBuffer, shard: GradientShard, sum_dtype: torch.dtype
    ) -> None:
        self.buffer = buffer
        self.sum: torch.Tensor | None = None  # Of earlier micro-batches. The buffer is then empty.
        self._summed = 0  # A bit for each parameter in `sum`.
        self._plan, self._shard, self._sum_dtype = plan, shard, sum_dtype

    def pack_on_arrival(self, index: int, factor: float) -> None:
        """Pack one gradient ahead of the rest, unless it has to join the local sum first."""
        if self.sum is None:
            self._shard.note_sent(self.buffer.pack(self._take([index]), factor))

    def pack(self, indices: Iterable[int], factor: float) -> GradientBuffer:
        """Complete the buffer, with these gradients times `factor` and the local sum."""
        if self.sum is not None:
            self.accumulate(indices, factor)
            self.buffer.pack_bucket(self.sum, self._summed)
            self.sum, self._summed = None, 0
        elif (gradients := self._take(indices)) or self.buffer.packed:
            self._shard.note_sent(self.buffer.pack(gradients, factor))
            self.buffer.zero_missing()
        return self.buffer

    def accumulate(self, indices: Iterable[int], factor: float) -> None:
        """Add these gradients times `factor` to the local sum."""
        if self.buffer.packed:  # A backward that was to be reduced has failed midway.
            for index, gradient in self.buffer.packed_on_arrival():
                self.restore(index, gradient)
            self.buffer.take()
        if not (gradients := self._take(indices)):
            return
        flat, spans = self._empty_sum(self._sum_dtype), self._plan.spans
        if len(gradients) < len(spans):
            flat.zero_()
        if sources := {spans[i].start: gradient for i, gradient in gradients.items() if spans[i]}:
            probe = ops_for(flat.device).pack(flat, [*sources], [*sources.values()], factor)
            self._shard.note_sent(probe)
        self._summed |= sum(1 << index for index in gradients)
        self.sum = flat if self.sum is None else self.sum.add_(flat)

    def summed(self) -> Iterator[tuple[ParamInfo, torch.Tensor]]:
        """Each parameter's part of the local sum."""
        for index, info in enumerate(self._plan.infos):
            if (part := self.summed_part(index)) is not None:
                yield info, part

    def summed_part(self, index: int) -> torch.Tensor | None:
        """One parameter's, if it has one."""
        span, is_summed = self._plan.spans[index], self._summed >> index & 1
        return self.sum[span.start : span.stop] if self.sum is not None and is_summed else None

    def drop_summed(self, index: int) -> None:
        """Take one parameter out of the local sum."""
        if (part := self.summed_part(index)) is not None:
            part.zero_()
            self._summed &= ~(1 << index)
        if not self._summed:
            self.sum = None

    def restore(self, index: int, gradient: torch.Tensor) -> None:
        """Take back a part that `summed` gave."""
        if self.sum is None:  # A checkpoint's may be wider.
            self.sum = self._empty_sum(torch.promote_types(self._sum_dtype, gradient.dtype)).zero_()
        span = self._plan.spans[index]
        self.sum[span.start : span.stop].copy_(gradient)
        self._summed |= 1 << index

    def discard(self, indices: Iterable[int]) -> None:
        """Drop these parameters' `.grad`, and all that was taken before."""
        self._take(indices)
        self.buffer.take()
        self.sum, self._summed = None, 0

    def _take(self, indices: Iterable[int]) -> dict[int, torch.Tensor]:
        gradients = {}
        with as_plain_tensors():
            for index in sorted(indices):
                parameter = self._plan.infos[index].parameter
                if (gradient := get_grad(parameter)) is not None:
                    gradients[index] = _as_real(gradient.detach())
                    set_grad(parameter, None)
        return gradients

    def _empty_sum(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(self._plan.numel, dtype=dtype, device=get_accelerator().device())


def _as_real(gradient: torch.Tensor) -> torch.Tensor:
    dense = gradient.to_dense().resolve_neg()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).contiguous()
