"""The column ops on kernels: their tables, which both kinds of kernel read, and the C++ calls."""

import ctypes
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from zerocore.op_builder import tables
from zerocore.op_builder.columns import ColumnMap, Columns, ColumnSegment, Packed


class PreparedMap(NamedTuple):
    """A map's table, and the column indices that its rows point into, on one device."""

    rows: Tensor
    chunks: int
    indices: Tensor


class KernelColumns(Columns, ABC):
    """One kernel call for a whole map. What the kernels do not cover goes to the reference."""

    def __init__(self, device: torch.device, chunk: int, column_block: int) -> None:
        self._device, self._chunk, self._column_block = device, chunk, column_block

    def gather(self, packed: Tensor, flat: Tensor, columns: ColumnMap) -> None:
        if not self._try_to_move(packed, flat, columns, gathers=True):
            super().gather(packed, flat, columns)

    def scatter(self, packed: Tensor, flat: Tensor, columns: ColumnMap) -> None:
        if not self._try_to_move(packed, flat, columns, gathers=False):
            super().scatter(packed, flat, columns)

    def sum_squares(self, segments: Sequence[ColumnSegment]) -> None:
        cells: dict[torch.dtype, list[int]] = defaultdict(list)
        members: dict[torch.dtype, list[ColumnSegment]] = defaultdict(list)
        for segment in segments:
            values, start, sums = segment
            size, width = values.numel(), sums.numel()
            if not (
                tables.fits(values, size, self._device)
                and tables.fits(sums, width, self._device)
                and values.dtype in tables.DTYPES
                and sums.dtype is torch.float64
            ):
                super().sum_squares([segment])
            elif size:
                blocks = -(-width // self._column_block)  # Each counts as a chunk.
                cells[values.dtype] += (blocks * self._chunk, 0, values.data_ptr(), size)
                cells[values.dtype] += (start % width, width, sums.data_ptr())
                members[values.dtype].append(segment)
        for dtype, flat in cells.items():
            if not self._add_squares(tables.table_of(flat, 7, self._chunk), dtype):
                super().sum_squares(members[dtype])

    @abstractmethod
    def _move(self, prepared: PreparedMap, packed: Tensor, flat: Tensor, gathers: bool) -> bool:
        """Whether the kernel ran."""

    @abstractmethod
    def _add_squares(self, table: tables.Table, dtype: torch.dtype) -> bool:
        """Whether the kernel ran."""

    def _try_to_move(self, packed: Tensor, flat: Tensor, columns: ColumnMap, gathers: bool) -> bool:
        applies = (
            tables.fits(packed, columns.length, self._device)
            and tables.fits(flat, columns.flat_length, self._device)
            and packed.dtype is flat.dtype
            and flat.dtype in tables.DTYPES
        )
        if applies and columns.length:
            if self not in columns.prepared:
                columns.prepared[self] = self._prepare(columns)
            return self._move(columns.prepared[self], packed, flat, gathers)
        return applies

    def _prepare(self, columns: ColumnMap) -> PreparedMap:
        """A row is laid out as `Strip` in csrc/columns.h."""
        cells: list[int] = []
        indices, first_index = [], 0
        for strip, span, first in zip(columns.strips, columns.spans, columns.firsts, strict=True):
            if span.stop > span.start:
                mask = strip.mask[:1] if strip.mask.all() else strip.mask  # All: a single column.
                indices.append(mask.nonzero()[:, 0].int())
                origin, count = strip.offset - strip.elements.start, len(indices[-1])
                cells += (span.stop - span.start, 0, span.start, origin)
                cells += (first, count, len(mask), first_index)
                first_index += count
        table = tables.table_of(cells, 8, self._chunk)
        rows = torch.from_numpy(table.rows).to(self._device)
        return PreparedMap(rows, table.chunks, torch.cat(indices).to(self._device))


class HostColumns(KernelColumns):
    def __init__(self, library: ctypes.CDLL, chunk: int) -> None:
        super().__init__(torch.device("cpu"), chunk, column_block=1024)  # kColumnBlock
        common = (c_void_p, c_int64, c_int, c_int)
        library.zerocore_move_columns.argtypes = (*common, c_void_p, c_void_p, c_void_p, c_bool)
        library.zerocore_column_squares.argtypes = common
        library.zerocore_repack.argtypes = (c_void_p, *[c_int] * 3, *[c_int64] * 3)
        library.zerocore_add_scaled.argtypes = (*common, c_void_p, c_void_p, c_int, c_bool)
        self._library = library

    def repack(self, targets: Sequence[Packed], sources: Sequence[Packed]) -> None:
        both = [*targets, *sources]
        if not all(self._is_fp32(values, columns.length) for values, columns in both):
            return super().repack(targets, sources)
        for index, (_, elements, mask) in enumerate(sources[0].columns.strips):
            # Where each column lies, once the sources' parts of a row are end to end.
            order = torch.cat([each.columns.strips[index].mask.nonzero()[:, 0] for each in sources])
            place = torch.zeros_like(mask, dtype=torch.int64)
            place[order] = torch.arange(len(order), device=order.device)
            places = [place[each.columns.strips[index].mask] for each in both]
            cells: list[int] = []  # Laid out as `PackedPart` in csrc/columns.h.
            for (values, columns), own in zip(both, places, strict=True):
                part, first = values[columns.spans[index]], columns.firsts[index]
                cells += (part.data_ptr(), first, first + len(part), len(own), own.data_ptr())
            rows = range(elements.start // len(mask), -(-elements.stop // len(mask)))
            counts = len(targets), len(sources), torch.get_num_threads()
            parts = (c_int64 * len(cells))(*cells)
            self._library.zerocore_repack(parts, *counts, rows.start, len(rows), len(order))
        return None

    def add_scaled(
        self, total: Tensor, parts: Sequence[Tensor], multipliers: Sequence[float], overwrite: bool
    ) -> None:
        length, count, dtypes = total.numel(), len(parts), {part.dtype for part in parts}
        if not (
            self._is_fp32(total, length)
            and all(tables.fits(part, length, self._device) for part in parts)
            and len(dtypes) == 1
            and parts[0].dtype in tables.DTYPES
            and len(multipliers) == count
        ):
            return super().add_scaled(total, parts, multipliers, overwrite)
        code = tables.DTYPES.index(parts[0].dtype)
        work = total.data_ptr(), length, torch.get_num_threads(), code
        addresses = (c_void_p * count)(*(part.data_ptr() for part in parts))
        factors = (c_float * count)(*multipliers)
        self._library.zerocore_add_scaled(*work, addresses, factors, count, overwrite)
        return None

    def _is_fp32(self, tensor: Tensor, length: int) -> bool:
        return tables.fits(tensor, length, self._device) and tensor.dtype is torch.float32

    def _move(self, prepared: PreparedMap, packed: Tensor, flat: Tensor, gathers: bool) -> bool:
        work = prepared.rows.data_ptr(), len(prepared.rows), torch.get_num_threads()
        buffers = prepared.indices.data_ptr(), packed.data_ptr(), flat.data_ptr()
        code = tables.DTYPES.index(flat.dtype)
        self._library.zerocore_move_columns(*work, code, *buffers, gathers)
        return True

    def _add_squares(self, table: tables.Table, dtype: torch.dtype) -> bool:
        work = table.rows.ctypes.data, len(table.rows), torch.get_num_threads()
        self._library.zerocore_column_squares(*work, tables.DTYPES.index(dtype))
        return True
