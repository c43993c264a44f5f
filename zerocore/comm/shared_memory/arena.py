"""Host memory that the other ranks of this host can read.

Each rank has one sparse, anonymous memory file, which peers open through /proc. It has no name
to leave behind after a kill, and does not count against /dev/shm.
"""

import bisect
import ctypes
import functools
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
import torch

from zerocore.errors import ZerocoreError

_ALIGNMENT = 256
_MAP_FIXED = 0x10  # Linux's, which the mmap module lacks.
_MFD_CLOEXEC = 0x1


class Arena:
    """A first-fit allocator. Freed pages stay mapped, so a reused buffer costs no page faults."""

    def __init__(self) -> None:
        size = 2 * psutil.virtual_memory().total // mmap.PAGESIZE * mmap.PAGESIZE
        # conda's Python has no os.memfd_create.
        self.descriptor = ctypes.CDLL(None).memfd_create(b"zerocore", _MFD_CLOEXEC)
        os.ftruncate(self.descriptor, size)  # Raises OSError if that has failed.
        self.memory = mmap.mmap(self.descriptor, size)
        self._base = view(self.memory, 0, 1, torch.uint8).data_ptr()
        self._gaps = [(0, size)]
        # Tensors die on any thread and at any moment, even inside `empty`.
        self._returned: deque[tuple[int, int]] = deque()

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """An uninitialized tensor, whose memory comes back when its last view has gone."""
        if numel == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        self._collect()
        size = _round_up(numel * dtype.itemsize, _ALIGNMENT)
        alignment = _ALIGNMENT if size % mmap.PAGESIZE else mmap.PAGESIZE
        for index, (first, stop) in enumerate(self._gaps):
            start = _round_up(first, alignment)
            if start + size < stop:
                self._gaps[index : index + 1] = [(first, start)] * (first < start) + [
                    (start + size, stop)
                ]
                break
        else:
            raise ZerocoreError(f"Out of host memory: no room for another {size:,} bytes.")

        block = memoryview(self.memory)[start : start + size]
        weakref.finalize(block, self._returned.append, (start, start + size)).atexit = False
        return torch.frombuffer(block, dtype=dtype, count=numel)

    def offset_of(self, tensor: torch.Tensor) -> int:
        """Where a tensor from `empty`, or a view of one, starts."""
        return tensor.data_ptr() - self._base

    def trim(self) -> None:
        """Give the pages that no tensor uses back to the system."""
        self._collect()
        for start, stop in self._gaps:
            first_page = _round_up(start, mmap.PAGESIZE)
            if (length := (stop - first_page) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                self.memory.madvise(mmap.MADV_REMOVE, first_page, length)

    def _collect(self) -> None:
        while self._returned:
            start, stop = self._returned.popleft()
            index = bisect.bisect(self._gaps, (start, stop))
            if self._gaps[index][0] == stop:
                stop = self._gaps.pop(index)[1]
            if index and self._gaps[index - 1][1] == start:
                index -= 1
                start = self._gaps.pop(index)[0]
            self._gaps.insert(index, (start, stop))


@functools.cache
def own_arena() -> Arena:
    """This process's arena."""
    return Arena()


class ArenaFile(NamedTuple):
    """Some rank's arena, as this process has opened it."""

    descriptor: int
    memory: mmap.mmap


def map_end_to_end(
    parts: Sequence[tuple[ArenaFile, int]], numel: int, dtype: torch.dtype
) -> torch.Tensor | None:
    """One tensor over `numel` elements at each arena and offset; None unless all are whole pages.

    Nothing is copied, and the tensor follows its sources. A write makes that page private.
    """
    size = numel * dtype.itemsize
    if size % mmap.PAGESIZE or any(offset % mmap.PAGESIZE for _, offset in parts):
        return None
    whole = torch.frombuffer(mmap.mmap(-1, size * len(parts), mmap.MAP_PRIVATE), dtype=dtype)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    for index, (arena, offset) in enumerate(parts):
        address = whole.data_ptr() + index * size
        if _system_mmap()(address, size, access, flags, arena.descriptor, offset) != address:
            return None  # Such as a limit on the number of mappings.
    return whole


@functools.cache
def _system_mmap() -> Callable[..., int]:
    """Python's own cannot map at a given address."""
    function = ctypes.CDLL(None).mmap
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    function.restype = ctypes.c_void_p
    return function


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def view(memory: mmap.mmap, offset: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor over part of an arena's memory, which it does not own."""
    if numel == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=numel, offset=offset)
