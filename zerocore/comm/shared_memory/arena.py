"""Host memory that the other ranks of this host can read.

Each rank has one sparse, anonymous memory file, which peers open through /proc. It has no name
to leave behind after a kill, and does not count against /dev/shm.

Note [Forks]
------------
A forked child expects a copy of its parent's memory as it was, and would instead share the file.
So before a fork the buffers in use are copied to a second file, which the child maps in its place,
copy-on-write. Further forks reuse that snapshot if it is still equal, so a loader's workers share
one copy, as they would without the arena once the parent has updated its weights.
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

import numpy as np
import psutil
import torch

from zerocore.errors import ZerocoreError

_ALIGNMENT = 256
_MAP_FIXED = 0x10  # Linux's, which the mmap module lacks.
_MFD_CLOEXEC = 0x1
_COMPARED_AT_ONCE = 2**16  # Words, so that the result stays in cache.


class ArenaFile(NamedTuple):
    """Some rank's arena, as this process has opened it."""

    descriptor: int
    memory: mmap.mmap


class Arena:
    """A first-fit allocator. Freed pages stay mapped, so a reused buffer costs no page faults."""

    def __init__(self) -> None:
        size = 2 * psutil.virtual_memory().total // mmap.PAGESIZE * mmap.PAGESIZE
        self.descriptor, self.memory = _new_file(size)
        self._base = view(self.memory, 0, 1, torch.uint8).data_ptr()
        self._gaps = [(0, size)]
        # Tensors die on any thread and at any moment, even inside `empty`.
        self._returned: deque[tuple[int, int]] = deque()
        self._snapshot: ArenaFile | None = None
        self._is_shared = True
        os.register_at_fork(before=self._take_snapshot, after_in_child=self._map_snapshot)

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
        self.drop_snapshot()
        for start, stop in self._gaps:
            first_page = _round_up(start, mmap.PAGESIZE)
            if (length := (stop - first_page) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                self.memory.madvise(mmap.MADV_REMOVE, first_page, length)

    def drop_snapshot(self) -> None:
        """Leave the last fork's copy to the children, since the buffers are about to change."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            os.close(snapshot.descriptor)

    def _take_snapshot(self) -> None:
        """See Note [Forks]."""
        if not self._is_shared:
            return
        stops, starts = zip(*sorted([*self._gaps, *self._returned.copy()]), strict=True)
        used = [slice(a // 8, b // 8) for a, b in zip((0, *starts), stops, strict=False) if a < b]
        words = np.frombuffer(self.memory, np.int64)
        if self._snapshot is not None:
            copy = np.frombuffer(self._snapshot.memory, np.int64)
            if all(_are_equal(words[each], copy[each]) for each in used):
                return
            self.drop_snapshot()
        if used:
            self._snapshot = _new_file(_round_up(stops[-1], mmap.PAGESIZE))
            copy = np.frombuffer(self._snapshot.memory, np.int64)
            for each in used:
                copy[each] = words[each]

    def _map_snapshot(self) -> None:
        if self._snapshot is not None:
            _map_privately(self._base, len(self._snapshot.memory), self._snapshot.descriptor, 0)
        self.drop_snapshot()
        self._is_shared = False
        own_arena.cache_clear()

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
    for index, (arena, offset) in enumerate(parts):
        if not _map_privately(whole.data_ptr() + index * size, size, arena.descriptor, offset):
            return None  # Such as a limit on the number of mappings.
    return whole


def _new_file(size: int) -> ArenaFile:
    # conda's Python has no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"zerocore", _MFD_CLOEXEC)
    os.ftruncate(descriptor, size)  # Raises OSError if that has failed.
    return ArenaFile(descriptor, mmap.mmap(descriptor, size))


def _map_privately(address: int, size: int, descriptor: int, offset: int) -> bool:
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    return _system_mmap()(address, size, access, flags, descriptor, offset) == address


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    pieces = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, len(first), _COMPARED_AT_ONCE))
    return all(np.array_equal(first[piece], second[piece]) for piece in pieces)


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
