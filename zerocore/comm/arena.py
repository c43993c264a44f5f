"""Host memory that the other ranks of this host can read.

Each rank has one sparse, anonymous memory file, which peers open through /proc. It has no name
to leave behind after a kill, and does not count against /dev/shm.
"""

import bisect
import mmap
import os
import weakref
from collections import deque

import psutil
import torch

from zerocore.errors import ZerocoreError

_ALIGNMENT = 256


class Arena:
    """A first-fit allocator. Freed pages stay mapped, so a reused buffer costs no page faults."""

    def __init__(self) -> None:
        size = 2 * psutil.virtual_memory().total // mmap.PAGESIZE * mmap.PAGESIZE
        self.descriptor = os.memfd_create("zerocore")
        os.ftruncate(self.descriptor, size)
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
        size = -(-numel * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        fitting = (index for index, (start, stop) in enumerate(self._gaps) if stop - start > size)
        if (index := next(fitting, None)) is None:
            raise ZerocoreError(f"Out of host memory: no room for another {size:,} bytes.")
        start, stop = self._gaps[index]
        self._gaps[index] = (start + size, stop)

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
            first_page = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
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


def view(memory: mmap.mmap, offset: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor over part of an arena's memory, which it does not own."""
    if numel == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=numel, offset=offset)
