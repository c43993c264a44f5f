"""The ops for GPU memory: one Triton launch per dtype variant, on the current stream."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from zerocore.accelerator import get_accelerator
from zerocore.op_builder import reference, tables, triton_kernels
from zerocore.op_builder.interface import AdamSegment, AdamSettings
from zerocore.op_builder.triton_columns import TritonColumns

_CHUNK = triton_kernels.CHUNK.value


def triton_dtype(dtype: torch.dtype | None) -> Any:
    """The kernels take float32 where there is no tensor."""
    return getattr(tl, str(dtype or torch.float32).removeprefix("torch."))


class TritonOps:
    """`device` is a GPU, or the host under TRITON_INTERPRET=1."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.empty(0, device=device).device  # With its index filled in.
        self.columns = TritonColumns(self._device, self._launch)

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        by_dtype, left_over = tables.span_tables(tensors, self._device, _CHUNK)
        total = reference.sum_squares(left_over, self._device)
        for dtype, table in by_dtype.items():
            sums = total.new_empty(table.chunks)
            self._launch(triton_kernels.sum_squares, table, sums, triton_dtype(dtype))
            total += sums.sum()
        return total

    def scale(self, tensors: Sequence[Tensor], multiplier: float) -> None:
        by_dtype, left_over = tables.span_tables(tensors, self._device, _CHUNK)
        reference.scale(left_over, multiplier)
        for dtype, table in by_dtype.items():
            self._launch(triton_kernels.scale, table, float(multiplier), triton_dtype(dtype))

    def adam(
        self, segments: Sequence[AdamSegment], settings: AdamSettings, grad_multiplier: float
    ) -> None:
        by_variant, left_over = tables.adam_tables(segments, settings, self._device, _CHUNK)
        reference.adam(left_over, settings, grad_multiplier)
        constants = tables.AdamConstants.of(settings, grad_multiplier)
        for variant, table in by_variant.items():
            self._launch(triton_kernels.adam, table, *constants, *map(triton_dtype, variant))

    def pack(
        self, flat: Tensor, offsets: Sequence[int], sources: Sequence[Tensor], multiplier: float
    ) -> Tensor:
        """The caller may drop the sources at once, if they were made on the current stream.

        The table holds only their addresses, but torch hands freed memory to nothing that runs
        before the work already queued on its stream. So the launch must not move or be put off.
        """
        tables.fits(flat, flat.numel(), self._device)
        table = tables.pack_table(flat, offsets, sources, _CHUNK)
        if table is None:
            return reference.pack(flat, offsets, sources, multiplier)
        probe = torch.zeros((), dtype=torch.int32, device=self._device)
        dtypes = triton_dtype(flat.dtype), triton_dtype(sources[0].dtype)
        self._launch(triton_kernels.pack, table, probe, float(multiplier), *dtypes)
        return probe.view(torch.float32)

    def _launch(self, kernel: Any, table: tables.Table, *arguments: Any) -> None:
        # From pinned memory the copy does not wait for the device, and torch keeps that memory
        # from reuse until the copy is done.
        pinned = get_accelerator().pin_memory(torch.from_numpy(table.rows))
        rows = pinned.to(self._device, non_blocking=True)
        with torch.accelerator.device_index(self._device.index):
            kernel[(table.chunks,)](rows, len(rows), *arguments, **triton_kernels.OPTIONS)
