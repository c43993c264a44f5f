"""Host memory for bytes on their way to or from the disk."""

import mmap
import threading
import weakref
from collections import deque

import torch

from zerocore.accelerator import get_accelerator

#: Direct transfers need offsets, lengths and addresses that are multiples of this.
BLOCK = 4096


class Staging:
    """Aligned buffers. Freed ones are reused, but never add to the most that was in use at once.

    They are not malloc's, whose heap would grow to several times that.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque()  # Tensors die on any thread and at any moment.
        self._lock = threading.Lock()

    def empty(self, nbytes: int, pinned: bool = False) -> torch.Tensor:
        """Uninitialized bytes. `pinned` ones are for copies to or from the device."""
        with torch.inference_mode(False):
            if not nbytes or (pinned and get_accelerator().device().type != "cpu"):
                return _pinned(nbytes)
            memory = self._take(nbytes)
            block = memoryview(memory)[:nbytes]
            weakref.finalize(block, self._spare.append, memory).atexit = False
            return torch.frombuffer(block, dtype=torch.uint8)

    def trim(self) -> None:
        """Give back what is not in use."""
        with self._lock:
            self._spare.clear()

    def _take(self, nbytes: int) -> mmap.mmap:
        with self._lock:
            spare = [self._spare.popleft() for _ in range(len(self._spare))]
            fitting = (each for each in spare if nbytes <= len(each) <= 2 * nbytes)
            if (memory := min(fitting, key=len, default=None)) is not None:
                spare.remove(memory)
            freed = 0
            while memory is None and spare and freed < nbytes:
                freed += len(spare.pop(0))
            self._spare.extend(spare)
        return memory or mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def _pinned(nbytes: int) -> torch.Tensor:
    """Such memory is mostly aligned, and comes in powers of two that a spare block may double."""
    empty = get_accelerator().empty_host
    if (memory := empty(nbytes, torch.uint8, True, True)).data_ptr() % BLOCK == 0:
        return memory
    memory = empty(nbytes + BLOCK, torch.uint8, True, True)
    return memory[-memory.data_ptr() % BLOCK :][:nbytes]
