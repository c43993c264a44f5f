"""The ops for GPU memory: one Triton launch per dtype variant, on the current stream."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from zerocore.op_builder import reference, tables, triton_adam, triton_kernels
from zerocore.op_builder.interface import AdamSegment, AdamSettings
from zerocore.op_builder.triton_columns import TritonColumns
from zerocore.op_builder.triton_launch import Launcher, OnFailure

_CHUNK = triton_kernels.CHUNK.value


def triton_dtype(dtype: torch.dtype | None) -> Any:
    """The kernels take float32 where there is no tensor."""
    return getattr(tl, str(dtype or torch.float32).removeprefix("torch."))


class TritonOps:
    """`device` is a GPU, or the host under TRITON_INTERPRET=1.

    Without `on_failure`, a kernel's error is raised. With it, the reference gets that kernel's
    tensors; see Note [A failed launch has written nothing].
    """

    def __init__(self, device: torch.device, on_failure: OnFailure | None = None) -> None:
        self._device = torch.empty(0, device=device).device  # With its index filled in.
        self._launch_squares = Launcher("sum_squares", self._device, on_failure)
        self._launch_scale = Launcher("scale", self._device, on_failure)
        self._launch_adam = Launcher("adam", self._device, on_failure)
        self._launch_pack = Launcher("pack", self._device, on_failure)
        self.columns = TritonColumns(self._device, Launcher("columns", self._device, on_failure))

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        by_dtype, left_over = tables.span_tables(tensors, self._device, _CHUNK)
        total = reference.sum_squares(left_over, self._device)
        for dtype, table in by_dtype.items():
            sums = total.new_empty(table.chunks)
            if self._launch_squares(triton_kernels.sum_squares, table, sums, triton_dtype(dtype)):
                total += sums.sum()
            else:
                total += reference.sum_squares(_in_table(tensors, left_over, dtype), self._device)
        return total

    def scale(self, tensors: Sequence[Tensor], multiplier: float) -> None:
        by_dtype, left_over = tables.span_tables(tensors, self._device, _CHUNK)
        reference.scale(left_over, multiplier)
        for dtype, table in by_dtype.items():
            arguments = float(multiplier), triton_dtype(dtype)
            if not self._launch_scale(triton_kernels.scale, table, *arguments):
                reference.scale(_in_table(tensors, left_over, dtype), multiplier)

    def adam(
        self, segments: Sequence[AdamSegment], settings: AdamSettings, grad_multiplier: float
    ) -> None:
        by_variant, left_over = tables.adam_tables(segments, settings, self._device, _CHUNK)
        reference.adam(left_over, settings, grad_multiplier)
        constants = tables.AdamConstants.of(settings, grad_multiplier)
        for variant, table in by_variant.items():
            arguments = *constants, *map(triton_dtype, variant)
            if not self._launch_adam(triton_adam.adam, table, *arguments):
                done = set(map(id, left_over))
                rest = [
                    s for s in segments if tables.adam_variant(s) == variant and id(s) not in done
                ]
                reference.adam(rest, settings, grad_multiplier)

    def pack(
        self, flat: Tensor, offsets: Sequence[int], sources: Sequence[Tensor], multiplier: float
    ) -> Tensor:
        """The caller may drop the sources at once, if they were made on the current stream.

        The table holds only their addresses, but torch hands freed memory to nothing that runs
        before the work already queued on its stream. So the launch must not move or be put off.
        """
        tables.fits(flat, flat.numel(), self._device)
        table = tables.pack_table(flat, offsets, sources, _CHUNK)
        if table is not None:
            probe = torch.zeros((), dtype=torch.int32, device=self._device)
            dtypes = triton_dtype(flat.dtype), triton_dtype(sources[0].dtype)
            if self._launch_pack(triton_kernels.pack, table, probe, float(multiplier), *dtypes):
                return probe.view(torch.float32)
        return reference.pack(flat, offsets, sources, multiplier)


def _in_table(
    tensors: Sequence[Tensor], left_over: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    done = set(map(id, left_over))
    return [tensor for tensor in tensors if tensor.dtype is dtype and id(tensor) not in done]
