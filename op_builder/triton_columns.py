"""The column ops as Triton kernels. columns.py defines what they compute."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from zerocore.op_builder import tables
from zerocore.op_builder.column_kernels import KernelColumns, PreparedMap
from zerocore.op_builder.triton_kernels import CHUNK, MASKED, _locate, _widen
from zerocore.op_builder.triton_launch import Launcher

ROWS = tl.constexpr(32)
COLUMNS = tl.constexpr(32)


@triton.jit(do_not_specialize=["count"])
def move_columns(table, count, indices, packed, flat, GATHERS: tl.constexpr):
    """The table's rows are laid out as `Strip` in csrc/columns.h."""
    strip, begin, length = _locate(table, count, 8)
    first, taken, width = tl.load(strip + 4) + begin, tl.load(strip + 5), tl.load(strip + 6)
    packed += tl.load(strip + 2) + begin
    flat += tl.load(strip + 3) + first // taken * width
    indices += tl.load(strip + 7)
    # Within a chunk 32 bits will do, and they divide much faster.
    first_column, per_row = (first % taken).to(tl.int32), taken.to(tl.int32)
    start = length * 0
    while start < length:
        at = start + tl.arange(0, MASKED)
        place = first_column + at
        elements = flat + place // per_row * width + tl.load(indices + place % per_row)
        if GATHERS:
            tl.store(packed + at, tl.load(elements, mask=at < length), mask=at < length)
        else:
            tl.store(elements, tl.load(packed + at, mask=at < length), mask=at < length)
        start += MASKED


@triton.jit(do_not_specialize=["count"])
def column_squares(table, count, DTYPE: tl.constexpr):
    """A program adds up a block of columns by itself, since atomic adds would vary by run."""
    segment, begin, _ = _locate(table, count, 7)
    values = tl.load(segment + 2).to(tl.pointer_type(DTYPE))
    size, start, width = tl.load(segment + 3), -tl.load(segment + 4), tl.load(segment + 5)
    columns = begin // CHUNK * COLUMNS + tl.arange(0, COLUMNS)
    squares = tl.zeros([ROWS, COLUMNS], tl.float64)
    while start < size:
        at = start + tl.arange(0, ROWS)[:, None] * width + columns[None, :]
        is_present = (at >= 0) & (at < size) & (columns < width)[None, :]
        x = _widen(tl.load(values + at, mask=is_present, other=0.0)).to(tl.float64)
        squares += x * x
        start += ROWS * width
    sums = tl.load(segment + 6).to(tl.pointer_type(tl.float64)) + columns
    total = tl.load(sums, mask=columns < width) + tl.sum(squares, 0)
    tl.store(sums, total, mask=columns < width)


class TritonColumns(KernelColumns):
    def __init__(self, device: torch.device, launch: Launcher) -> None:
        super().__init__(device, CHUNK.value, COLUMNS.value)
        self._launch = launch

    def _move(self, prepared: PreparedMap, packed: Tensor, flat: Tensor, gathers: bool) -> bool:
        rows, chunks, indices = prepared
        bits = torch.int32 if flat.dtype is torch.float32 else torch.int16
        buffers = indices, packed.view(bits), flat.view(bits)
        return self._launch.run(move_columns, rows, chunks, *buffers, gathers)

    def _add_squares(self, table: tables.Table, dtype: torch.dtype) -> bool:
        return self._launch(column_squares, table, getattr(tl, str(dtype).removeprefix("torch.")))
