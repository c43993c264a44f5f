"""Parameter shards on the disk: reading them ahead of their all-gathers, and updating them."""

import weakref

import torch

from zerocore.errors import DiskError
from zerocore.zero.disk.file import Extent, Read
from zerocore.zero.disk.view import DiskView, poisoned
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import PARAM, PARAM_COPY, Store, Tier


class ShardReader:
    """Reads one of a model's shards, and starts on that which followed it the last time.

    Forward and backward go opposite ways, so a guess depends on the last two shards.
    """

    def __init__(self) -> None:
        self._last_two = 0, 0
        self._following: dict[tuple[int, int], weakref.ref[Extent]] = {}
        self._ahead: tuple[weakref.ref[Extent], int, Read] | None = None

    def read(self, shard: DiskView, pinned: bool) -> tuple[torch.Tensor, DiskError | None]:
        """Its elements in host memory, or else NaN and why."""
        extent, ahead, self._ahead = shard.extent, self._ahead, None
        is_ahead = ahead is not None and (ahead[0](), ahead[1]) == (extent, extent.writes)
        read = ahead[2] if ahead and is_ahead else shard.read(pinned=pinned)
        self._following[self._last_two] = weakref.ref(extent)
        self._last_two = self._last_two[1], id(extent)
        if (guess := self._following.get(self._last_two)) and (following := guess()):
            self._ahead = guess, following.writes, following.read(0, following.nbytes, pinned)
        try:
            return read.finish().view(shard.dtype), None
        except DiskError as error:
            return poisoned(read).view(shard.dtype), error

    def drop_ahead(self) -> None:
        """Free a guess that an update is about to outdate."""
        self._ahead = None


class DiskParamCopy:
    """As `ParamCopy`, for a PARAM on the disk. Its writes are counted, so none is compared."""

    def __init__(self, store: Store) -> None:
        self._store, self._writes = store, -1
        self._is_written = False
        self.adopt_edits()

    def adopt_edits(self) -> None:
        """Copy the parameters again, if the script has edited them."""
        if (shard := self._shard()).extent.writes != self._writes:
            self._store[PARAM_COPY].copy_(shard)
            self._writes = shard.extent.writes

    def write_back(self) -> None:
        """Start writing what the optimizer wrote to the parameters, unless that is under way."""
        if self._is_written:
            return
        copy, shard = self._store[PARAM_COPY], self._shard()
        staged = shard.staged(self._store.declared[PARAM].is_pinned)
        if self._store.tier(PARAM_COPY) is Tier.HOST:
            staged.copy_(copy)
        else:
            host_copies().to_host(staged, copy).synchronize()
        shard.write(staged)
        self._is_written = True

    def wait_for_write_back(self) -> None:
        """A read waits for the write by itself."""
        self._writes, self._is_written = self._shard().extent.writes, False

    def _shard(self) -> DiskView:
        shard = self._store.shard(PARAM)
        assert isinstance(shard, DiskView)
        return shard
