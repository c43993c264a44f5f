"""Lists of tensors as tables of addresses, so that one call of a kernel covers them all.

A table holds the segments of one dtype variant, a row of 64-bit cells each. A row starts with the
segment's length and the number of its first chunk, the unit of work of a thread or a GPU block.
Kernels trust their tables, so everything is checked here. What they do not cover (float64,
strided tensors) is handed back for the reference.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zerocore.errors import UsageError
from zerocore.op_builder.interface import AdamSegment, AdamSettings, Unpacked
from zerocore.op_builder.quantized import CODE_DTYPES
from zerocore.op_builder.rounding import BLOCK, noise_seed


class AdamVariant(NamedTuple):
    """The dtypes of a segment's tensors. An int16 master is split, and int8 moments are codes."""

    grad: torch.dtype
    master: torch.dtype
    weight: torch.dtype | None
    moments: torch.dtype


DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# In the order of the C++ enum DType.
STORED_DTYPES = (*DTYPES, torch.int16, torch.int8)
_MASTERS = [(torch.float32, weight) for weight in (None, *DTYPES[1:])]
_MASTERS += [(torch.int16, torch.bfloat16), (torch.bfloat16, None)]
ADAM_VARIANTS = [
    AdamVariant(grad, master, weight, moments)
    for moments in (torch.float32, torch.bfloat16, torch.int8)
    for master, weight in _MASTERS
    for grad in DTYPES
]
PACK_VARIANTS = [(target, source) for target in DTYPES for source in DTYPES]


class Table(NamedTuple):
    # Not numpy's, whose code is out of cache after each matrix product, and so slow.
    cells: "array[int]"
    width: int
    chunks: int

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self.cells, dtype=np.int64).reshape(-1, self.width)


def span_tables(
    tensors: Sequence[Tensor], device: torch.device, chunk: int
) -> tuple[dict[torch.dtype, Table], list[Tensor]]:
    """Rows of length, first chunk and address by dtype, and the tensors left over."""
    cells: dict[torch.dtype, list[int]] = defaultdict(list)
    left_over = []
    for tensor in tensors:
        if not (length := tensor.numel()):
            continue
        if fits(tensor, length, device) and tensor.dtype in DTYPES:
            cells[tensor.dtype] += (length, 0, tensor.data_ptr())
        else:
            left_over.append(tensor)
    return {dtype: table_of(flat, 3, chunk) for dtype, flat in cells.items()}, left_over


def pack_table(
    flat: Tensor, offsets: Sequence[int], sources: Sequence[Tensor], chunk: int
) -> Table | None:
    """Rows of length, first chunk, target and source; None if the kernel does not apply."""
    start, width, room = flat.data_ptr(), flat.element_size(), flat.numel()
    dtype, device = sources[0].dtype if sources else None, flat.device
    cells: list[int] = []
    for offset, source in zip(offsets, sources, strict=True):
        length = source.numel()
        if not 0 <= offset <= room - length:
            raise UsageError(f"{length} elements at offset {offset} do not fit in {room}.")
        if source.dtype is not dtype or not fits(source, length, device):
            return None
        if length:
            cells += (length, 0, start + offset * width, source.data_ptr())
    applies = cells and dtype in DTYPES and flat.dtype in DTYPES and flat.is_contiguous()
    return table_of(cells, 4, chunk) if applies else None


def sum_table(total: Tensor, part: Unpacked, chunk: int) -> Table | None:
    """Rows of length, first chunk, offset and source; None if the kernel does not apply.

    The rows tile `total`. Those between the part's sources have none.
    """
    cells: list[int] = []
    end, room, device, dtype = 0, total.numel(), total.device, part.source_dtype
    for offset, source in zip(part.offsets, part.sources, strict=True):
        length = source.numel()
        if not end <= offset <= room - length:
            raise UsageError(f"{length} elements at offset {offset} do not fit in {end} to {room}.")
        if source.dtype is not dtype or dtype not in DTYPES or not fits(source, length, device):
            return None
        if offset > end:
            cells += (offset - end, 0, end, 0)
        if length:
            cells += (length, 0, offset, source.data_ptr())
        end = offset + length
    if room > end:
        cells += (room - end, 0, end, 0)
    return table_of(cells, 4, chunk) if cells else None


def adam_variant(segment: AdamSegment) -> AdamVariant:
    weight = None if segment.weight is None else segment.weight.dtype
    return AdamVariant(segment.grad.dtype, segment.master.dtype, weight, segment.exp_avg.dtype)


def zero_segment(variant: AdamVariant, length: int, device: torch.device) -> AdamSegment:
    """A segment of this variant for the first step, with all its tensors zero."""

    def zeros(dtype: torch.dtype, covers: int = 1) -> Tensor:
        return torch.zeros(-(-length // covers), dtype=dtype, device=device)

    grad, master, weight, moments = variant
    first, second = map(zeros, CODE_DTYPES if moments is torch.int8 else (moments, moments))
    copy = None if weight is None else zeros(weight)
    segment = AdamSegment(zeros(master), zeros(grad), first, second, copy, 1)
    if master is torch.int16:
        segment = segment._replace(ties=zeros(torch.uint8, 8))
    if moments is torch.int8:
        segment = segment._replace(scales=(zeros(torch.uint8, BLOCK), zeros(torch.uint8, BLOCK)))
    return segment


def adam_tables(
    segments: Sequence[AdamSegment],
    settings: AdamSettings,
    device: torch.device,
    chunk: int,
    has_results: bool = False,
) -> tuple[dict[AdamVariant, Table], list[AdamSegment]]:
    """Tables by variant, and the segments left over.

    A row holds length, first chunk, the eight addresses in AdamSegment's order, the seed of the
    rounding, and as doubles the step size and the inverse of the root correction. For a kernel
    that `has_results`, it ends with the address that the master is written to.
    """
    cells: dict[AdamVariant, list[int]] = defaultdict(list)
    factors_of_step: dict[int, list[int]] = {}
    left_over = []
    for segment in segments:
        master, grad, exp_avg, exp_avg_sq, weight, step, ties, scales, start, result = segment
        length = master.numel()
        variant = adam_variant(segment)
        if not (
            fits(master, length, device)
            and fits(grad, length, device)
            and fits(exp_avg, length, device)
            and fits(exp_avg_sq, length, device)
            and (weight is None or fits(weight, length, device))
            and (ties is None or _has_byte_for_each(8, ties, length, device))
            and (ties is not None) == (variant.master is torch.int16)
            and _are_moments(variant.moments, exp_avg_sq.dtype, scales, length, device)
            and (result is None or (has_results and _is_result(result, master, device)))
            and (variant in cells or variant in ADAM_VARIANTS)
        ):
            left_over.append(segment)
        elif length:
            if step not in factors_of_step:
                step_size, root_correction = settings.corrections(step)
                factors = np.array([step_size, 1 / root_correction], dtype=np.float64)
                factors_of_step[step] = factors.view(np.int64).tolist()
            row = cells[variant]
            row += (length, 0, master.data_ptr(), grad.data_ptr(), exp_avg.data_ptr())
            row += (exp_avg_sq.data_ptr(), 0 if weight is None else weight.data_ptr())
            row.append(0 if ties is None else ties.data_ptr())
            row += (0, 0) if scales is None else (scales[0].data_ptr(), scales[1].data_ptr())
            row += (noise_seed(start, step), *factors_of_step[step])
            if has_results:
                row.append((master if result is None else result).data_ptr())
    width = 14 if has_results else 13
    return {variant: table_of(flat, width, chunk) for variant, flat in cells.items()}, left_over


def _is_result(result: Tensor, master: Tensor, device: torch.device) -> bool:
    return fits(result, master.numel(), device) and result.dtype is master.dtype is torch.float32


def _are_moments(
    first: torch.dtype,
    second: torch.dtype,
    scales: tuple[Tensor, Tensor] | None,
    length: int,
    device: torch.device,
) -> bool:
    if scales is None:
        return first is second and first.is_floating_point
    has_scales = all(_has_byte_for_each(BLOCK, each, length, device) for each in scales)
    return has_scales and (first, second) == CODE_DTYPES


def _has_byte_for_each(run: int, tensor: Tensor, length: int, device: torch.device) -> bool:
    return fits(tensor, -(-length // run), device) and tensor.dtype is torch.uint8


class AdamConstants(NamedTuple):
    """What all segments of a call share, worked out in double precision before it is rounded."""

    grad_multiplier: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps: float
    l2: float
    decay: float
    adopt_edits: float

    @classmethod
    def of(cls, settings: AdamSettings, grad_multiplier: float) -> "AdamConstants":
        decay, steps = settings.weight_decay, settings.steps
        l2, factor = (0, 1 - steps * settings.lr * decay) if settings.decoupled else (decay, 1)
        beta1, beta2 = settings.beta1**steps, settings.beta2**steps
        moments = (1 - beta1, beta2, steps * (1 - beta2))
        values = (grad_multiplier, *moments, settings.eps, l2, factor, settings.adopt_weight_edits)
        # All floats, since Triton compiles a kernel again when an argument's type changes.
        return cls(*map(float, values))


def fits(tensor: Tensor, length: int, device: torch.device) -> bool:
    """Whether `length` elements start at the tensor's address. Raises if it has not that many."""
    if tensor.device != device:
        raise UsageError(
            f"A tensor on {tensor.device} was passed to the ops for {device}. "
            "Move it, or use ops_for(tensor.device)."
        )
    if tensor.numel() != length:
        raise UsageError(
            f"Tensors that an op walks together must have one length, but have {length} and "
            f"{tensor.numel()} elements."
        )
    return tensor.is_contiguous()


def table_of(cells: list[int], width: int, chunk: int) -> Table:
    """Rows of `width` cells, with the numbers of their first chunks filled in."""
    numbered, chunks = array("q", cells), 0
    for row in range(0, len(cells), width):
        numbered[row + 1] = chunks
        chunks += -(-cells[row] // chunk)
    return Table(numbered, width, chunks)
