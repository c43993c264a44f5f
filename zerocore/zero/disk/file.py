"""A rank's file on the disk tier: reserving extents of it, and reading and writing them.

Note [The offload file]
-----------------------
A rank has one file in each `nvme_path`. It has no name, so jobs can share the folder, and the
kernel frees it however the process ends. Each buffer is an *extent* of it, whose space is reserved
at once. Transfers are direct, past the page cache, and so are whole blocks in aligned memory.

Writes go on behind the caller, and a read may be started ahead. A transfer waits for the earlier
ones that it conflicts with, so the result is that of program order.

A failed write would leave stale bytes, so after any failure all of the file's transfers fail. See
Note [Disk errors] for who is told.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import torch

from zerocore.errors import DiskError, UsageError
from zerocore.zero.disk import failures
from zerocore.zero.disk.staging import BLOCK, Staging

#: Bytes that may wait in memory to be written, before a writer has to wait.
MOST_UNWRITTEN = 2**24
_THREADS = 8
_BOUNCE_BYTES = 2**22  # Of unaligned data that is copied at once.
_RESERVE, _PUNCH_HOLE = 0, 3  # Modes of fallocate.

_files: weakref.WeakValueDictionary[str, "DiskFile"] = weakref.WeakValueDictionary()


class _Transfer(NamedTuple):
    blocks: range  # In bytes.
    is_write: bool
    done: Future[None]


class Read(NamedTuple):
    """A read that has been started."""

    octets: torch.Tensor
    done: Future[None]

    def finish(self) -> torch.Tensor:
        """The bytes, in host memory of their own. Raises DiskError if they could not be read."""
        self.done.result()
        return self.octets


class Extent:
    """A run of a file's bytes, uninitialized at first. It is reserved while this object lives."""

    def __init__(self, file: "DiskFile", nbytes: int) -> None:
        self.file, self.nbytes = file, nbytes
        self.writes = 0  # How many have been started.
        self._place = file.reserve(_round_up(nbytes))
        weakref.finalize(self, file.release, self._place).atexit = False

    def read(self, start: int, stop: int, pinned: bool = False, ahead: bool = True) -> Read:
        """Start reading some bytes. Unless `ahead`, this thread does it now."""
        blocks = self._blocks(start, stop)
        staged = self.file.staging.empty(len(blocks), pinned)
        memory, file = staged.numpy(), self.file
        done = file.submit(blocks, False, lambda: file.read(blocks.start, memory), self, ahead)
        return Read(staged[start % BLOCK :][: stop - start], done)

    def write(self, start: int, values: torch.Tensor) -> None:
        """Start writing a flat host tensor at a byte offset. It must not change from now on."""
        memory, file = values.view(torch.uint8).numpy(), self.file
        blocks, offset = self._blocks(start, start + len(memory)), self._place.start + start
        self.writes += 1
        file.submit(blocks, True, lambda: file.write(offset, memory), self, True)

    def _blocks(self, start: int, stop: int) -> range:
        assert 0 <= start <= stop <= self.nbytes
        return self._place[start - start % BLOCK : _round_up(stop)]


class DiskFile:
    """See Note [The offload file]."""

    def __init__(self, folder: str) -> None:
        self.folder, self.reserved = folder, 0
        self.failure: str | None = None
        self.staging = Staging()
        self._pid, self._end = os.getpid(), 0
        self._gaps: list[range] = []
        self._released: deque[range] = deque()  # The collector may add to it at any time.
        self._transfers: list[_Transfer] = []
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "zerocore-disk")
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, prefix="zerocore-") as file:
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise DiskError(
                f"No file can be made in nvme_path {folder}: {error.strerror}. Name a folder that "
                "this user may write to, on every host."
            ) from error
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.is_direct = _make_direct(self._descriptor)

    @classmethod
    def in_folder(cls, folder: str) -> "DiskFile":
        """This process's file there. It is closed when nothing refers to it."""
        file = _files.get(folder := os.path.abspath(os.path.expanduser(folder)))
        if file is None or file.failure is not None:
            file = _files[folder] = cls(folder)
        return file

    def reserve(self, length: int) -> range:
        """Space for an extent."""
        self._check_process()
        with self._lock:
            place = self._take_gap(length)
            code = self._fallocate(_RESERVE, place)
            if code == errno.EOPNOTSUPP:  # Then a lack of space shows only in a write.
                code = self._extend()
        if code:
            free = shutil.disk_usage(self.folder).free
            message = (
                f"{length / 2**30:.2f} GiB more cannot be reserved in nvme_path {self.folder}: "
                f"{os.strerror(code)}. This rank has {(self.reserved - length) / 2**30:.2f} GiB "
                f"there, and {free / 2**30:.2f} GiB are free. Make room, or name a larger disk."
            )
            if not failures.are_put_off():
                self.release(place)
                raise DiskError(message)
            self._fail(message, failures.collector())
        return place

    def release(self, place: range) -> None:
        """Give an extent's space back. A forked child must not, as the file is its parent's."""
        if os.getpid() == self._pid:
            self._fallocate(_PUNCH_HOLE, place)
            self.reserved -= len(place)
            self._released.append(place)

    def submit(
        self, blocks: range, is_write: bool, work: Callable[[], None], extent: Extent, ahead: bool
    ) -> Future[None]:
        """Run a transfer after those that it conflicts with. `extent` lives until then."""
        self._check_process()
        if is_write:
            self.limit_unwritten(MOST_UNWRITTEN - len(blocks))
        done, errors = Future[None](), failures.collector()

        def run(_: Extent) -> None:
            wait(earlier)
            try:
                if self.failure is None:
                    work()
            except OSError as error:
                message = (
                    f"{'Writing to' if is_write else 'Reading from'} nvme_path {self.folder} "
                    f"failed: {error.strerror}. The state there is lost. Check the disk, and "
                    "restart from the last checkpoint."
                )
                self._fail(message, errors)
            except BaseException:
                self._fail(f"A transfer in nvme_path {self.folder} was cut short.", errors)
                raise
            finally:
                if self.failure is None:
                    done.set_result(None)
                else:
                    errors.append(self.failure)
                    done.set_exception(DiskError(self.failure))

        with self._lock:
            self._transfers = [each for each in self._transfers if not each.done.done()]
            earlier = [
                each.done
                for each in self._transfers
                if (is_write or each.is_write) and _intersect(each.blocks, blocks)
            ]
            self._transfers.append(_Transfer(blocks, is_write, done))
            # In this order, so no thread waits for a transfer that is queued behind its own.
            with contextlib.suppress(RuntimeError):  # Python starts no work once it is exiting.
                if ahead:
                    self._threads.submit(run, extent)
                    return done
        run(extent)
        return done

    def limit_unwritten(self, most: int) -> None:
        """Wait until at most this many bytes have yet to be written."""
        writes = deque(each for each in self._transfers if each.is_write and not each.done.done())
        unwritten = sum(len(each.blocks) for each in writes)
        while writes and unwritten > most:
            wait([writes[0].done])
            unwritten -= len(writes.popleft().blocks)

    def read(self, offset: int, memory: np.ndarray) -> None:
        """Fill aligned memory with whole blocks."""
        self._transfer(os.preadv, offset, memory)

    def write(self, offset: int, memory: np.ndarray) -> None:
        """Write any bytes. Those that are not whole, aligned blocks go through a copy."""
        is_aligned = offset % BLOCK == memory.ctypes.data % BLOCK == 0
        done = len(memory) - len(memory) % BLOCK if is_aligned else 0
        self._transfer(os.pwritev, offset, memory[:done])
        while done < len(memory):
            skip = (offset + done) % BLOCK
            first, part = offset + done - skip, memory[done : done + _BOUNCE_BYTES - skip]
            bounce = np.empty(_round_up(skip + len(part)) + BLOCK, np.uint8)
            bounce = bounce[-bounce.ctypes.data % BLOCK :][: len(bounce) - BLOCK]
            if skip:
                self.read(first, bounce[:BLOCK])
            if (skip + len(part)) % BLOCK:
                self.read(first + len(bounce) - BLOCK, bounce[-BLOCK:])
            bounce[skip : skip + len(part)] = part
            self._transfer(os.pwritev, first, bounce)
            done += len(part)

    def _transfer(self, call: Callable[..., int], offset: int, memory: np.ndarray) -> None:
        done = 0
        while done < len(memory):
            if not (count := call(self._descriptor, [memory[done:]], offset + done)):
                raise OSError(errno.EIO, "the file has been cut short")
            done += count
        if done and not self.is_direct:  # Only clean pages can be dropped from the cache.
            os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, offset, done, os.POSIX_FADV_DONTNEED)

    def _take_gap(self, length: int) -> range:
        if self._released:
            released = [self._released.popleft() for _ in range(len(self._released))]
            self._gaps = _merged(self._gaps + released)
        self.reserved += length
        for index, gap in enumerate(self._gaps):
            if len(gap) >= length:
                self._gaps[index] = gap[length:]
                return gap[:length]
        self._end += length
        return range(self._end - length, self._end)

    def _fallocate(self, mode: int, place: range) -> int:
        """The error's number, or 0. Python's own has no modes, and may write the zeros itself."""
        bounds = ctypes.c_int64(place.start), ctypes.c_int64(len(place))
        while place and _libc.fallocate(self._descriptor, mode, *bounds):
            if ctypes.get_errno() != errno.EINTR:
                return ctypes.get_errno()
        return 0

    def _extend(self) -> int:
        try:
            os.ftruncate(self._descriptor, self._end)
        except OSError as error:
            return error.errno or errno.EIO
        return 0

    def _fail(self, message: str, errors: list[str]) -> None:
        self.failure = self.failure or message
        errors.append(self.failure)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                "A forked process, such as a loader's worker, cannot use state that is offloaded "
                "to NVMe. Do that in the rank's own process."
            )


_libc = ctypes.CDLL(None, use_errno=True)


def finish_writes() -> None:
    """Wait for all of this process's, and give back the memory that they took."""
    for file in list(_files.values()):
        file.limit_unwritten(0)
        file.staging.trim()


def _make_direct(descriptor: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
    except OSError:  # Not every file system has it.
        return False
    return True


def _merged(ranges: list[range]) -> list[range]:
    merged: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        joins = merged and merged[-1].stop == each.start
        merged.append(range(merged.pop().start, each.stop) if joins else each)
    return merged


def _intersect(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _round_up(nbytes: int) -> int:
    return -(-nbytes // BLOCK) * BLOCK
