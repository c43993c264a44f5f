"""A gradient shard on the disk."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.errors import DiskError
from zerocore.op_builder import Part, ops_for
from zerocore.zero.disk.file import Read
from zerocore.zero.disk.view import DiskView
from zerocore.zero.grads.shard import GradientShard
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import GRAD


class _Arrival(NamedTuple):
    downloaded: Event
    gradient: torch.Tensor
    earlier: Read | None  # The sum of the window so far.


class DiskGradientShard(GradientShard):
    """A reduce-scatter's output is downloaded while the sum so far is read, then both are added.

    A failure is left for the norm to raise; see Note [Disk errors].
    """

    _arrival: _Arrival | None = None

    def add(self, parts: Sequence[Part], are_borrowed: bool) -> None:
        declared, device, shard = self.declared, get_accelerator().device(), self._on_disk()
        self.wait_for_downloads()
        is_first, self._is_empty = self._is_empty, False
        if device.type == "cpu":  # There is no download to overlap, and memory is what is short.
            with suppress(DiskError):
                total = shard.staged() if is_first else shard.read().finish().view(shard.dtype)
                self.note_sent(ops_for(device).accumulate(total, parts, is_first))
                shard.write(total)
            return
        total = torch.empty(declared.numel, dtype=declared.dtype, device=device)
        self.note_sent(ops_for(device).accumulate(total, parts, True))
        landed, earlier = shard.staged(declared.is_pinned), None if is_first else shard.read()
        self._arrival = _Arrival(host_copies().to_host(landed, total), landed, earlier)

    def wait_for_downloads(self) -> None:
        if self._arrival is None:
            return
        (downloaded, gradient, earlier), self._arrival = self._arrival, None
        downloaded.synchronize()
        with suppress(DiskError):
            if earlier is not None:
                total = earlier.finish().view(gradient.dtype)
                ops_for(total.device).accumulate(total, [gradient], False)
                gradient = total
            self._on_disk().write(gradient)

    def _on_disk(self) -> DiskView:
        shard = self._store[GRAD]
        assert isinstance(shard, DiskView)
        return shard
