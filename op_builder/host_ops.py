"""The ops for host memory: calls into csrc/host_ops.cpp, which run without the GIL."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zerocore.op_builder import reference, tables
from zerocore.op_builder.column_kernels import HostColumns
from zerocore.op_builder.interface import AdamSegment, AdamSettings, Part, Probe, Unpacked

_CHUNK = 1 << 16  # kChunk in csrc/loops.h
_HOST = torch.device("cpu")
_code = tables.STORED_DTYPES.index


class HostOps:
    def __init__(self, library: ctypes.CDLL) -> None:
        # The data, its length, the number of threads and a dtype.
        common: list[Any] = [c_void_p, c_int64, c_int, c_int]
        library.zerocore_sum_squares.argtypes = [*common, c_void_p]
        library.zerocore_scale.argtypes = [*common, c_float]
        library.zerocore_adam.argtypes = [*common, c_int, c_int, c_int, c_void_p]
        parts: list[Any] = [c_int, c_void_p, c_int]
        library.zerocore_accumulate.argtypes = [*common, c_void_p, *parts, c_int, c_float, c_bool]
        library.zerocore_pack.argtypes = [*common, c_int, c_float]
        library.zerocore_accumulate.restype = library.zerocore_pack.restype = c_float
        self._library = library
        self.columns = HostColumns(library, _CHUNK)

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        by_dtype, left_over = tables.span_tables(tensors, _HOST, _CHUNK)
        total = reference.sum_squares(left_over, _HOST)
        for dtype, table in by_dtype.items():
            sums = np.empty(table.chunks, dtype=np.float64)
            self._library.zerocore_sum_squares(*_work(table), _code(dtype), sums.ctypes.data)
            total += sums.sum()  # torch's own sum would depend on the number of threads.
        return total

    def scale(self, tensors: Sequence[Tensor], multiplier: float) -> None:
        by_dtype, left_over = tables.span_tables(tensors, _HOST, _CHUNK)
        reference.scale(left_over, multiplier)
        for dtype, table in by_dtype.items():
            self._library.zerocore_scale(*_work(table), _code(dtype), multiplier)

    def adam(
        self, segments: Sequence[AdamSegment], settings: AdamSettings, grad_multiplier: float
    ) -> None:
        by_variant, left_over = tables.adam_tables(segments, settings, _HOST, _CHUNK, True)
        reference.adam(left_over, settings, grad_multiplier)
        values = tables.AdamConstants.of(settings, grad_multiplier)
        constants = (c_float * len(values))(*values)
        for variant, table in by_variant.items():
            codes = (_code(dtype or torch.float32) for dtype in variant)
            self._library.zerocore_adam(*_work(table), *codes, constants)

    def accumulate(self, total: Tensor, parts: Sequence[Part], overwrite: bool) -> Probe:
        tensors = [part for part in parts if not isinstance(part, Unpacked)]
        unpacked = [part for part in parts if isinstance(part, Unpacked)]
        length, table = total.numel(), None
        if (
            all(tables.fits(tensor, length, _HOST) for tensor in (total, *tensors))
            and len({part.dtype for part in parts}) == 1
            and len(unpacked) <= 1
            and total.dtype in tables.DTYPES
            and parts[0].dtype in tables.DTYPES
        ):
            own = unpacked[0] if unpacked else Unpacked((), (), 0.0, parts[0].dtype)
            table = tables.sum_table(total, own, _CHUNK)
        if table is None:
            return reference.accumulate(total, parts, overwrite)
        addresses = [None if isinstance(part, Unpacked) else part.data_ptr() for part in parts]
        return self._library.zerocore_accumulate(
            *_work(table),
            *(_code(total.dtype), total.data_ptr()),
            *(_code(own.dtype), (c_void_p * len(parts))(*addresses), len(parts)),
            *(_code(own.source_dtype), own.multiplier),
            overwrite,
        )

    def pack(
        self, flat: Tensor, offsets: Sequence[int], sources: Sequence[Tensor], multiplier: float
    ) -> Probe:
        table = tables.pack_table(flat, offsets, sources, _CHUNK)
        if table is None:
            return reference.pack(flat, offsets, sources, multiplier)
        codes = _code(flat.dtype), _code(sources[0].dtype)
        return self._library.zerocore_pack(*_work(table), *codes, multiplier)


def _work(table: tables.Table) -> tuple[int, int, int]:
    address, cells = table.cells.buffer_info()
    return address, cells // table.width, torch.get_num_threads()
