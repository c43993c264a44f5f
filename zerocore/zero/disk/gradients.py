"""A gradient shard on the disk."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.errors import DiskError
from zerocore.op_builder import Part, ops_for
from zerocore.zero.disk.file import Read, aligned_empty
from zerocore.zero.disk.view import DiskView
from zerocore.zero.grads.shard import GradientShard
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import GRAD


class _Arrival(NamedTuple):
    downloaded: Event
    gradient: torch.Tensor
    earlier: Read | None  # The sum of the window so far.


class DiskGradientShard(GradientShard):
    """A reduce-scatter's output is downloaded while the sum so far is read, then both are added."""

    _arrival: _Arrival | None = None

    def add(self, parts: Sequence[Part], are_borrowed: bool) -> None:
        declared, device = self.declared, get_accelerator().device()
        total = torch.empty(declared.numel, dtype=declared.dtype, device=device)
        self.note_sent(ops_for(device).accumulate(total, parts, True))
        self.wait_for_downloads()
        landed = aligned_empty(declared.nbytes, declared.is_pinned).view(declared.dtype)
        earlier = None if self._is_empty else self._on_disk().read()
        self._arrival = _Arrival(host_copies().to_host(landed, total), landed, earlier)
        self._is_empty = False

    def wait_for_downloads(self) -> None:
        if self._arrival is None:
            return
        (downloaded, gradient, earlier), self._arrival = self._arrival, None
        downloaded.synchronize()
        with suppress(DiskError):  # Then the norm fails too; see Note [Disk errors].
            if earlier is not None:
                total = earlier.finish().view(gradient.dtype)
                ops_for(total.device).accumulate(total, [gradient], False)
                gradient = total
            self._on_disk().write(gradient)

    def _on_disk(self) -> DiskView:
        shard = self._store[GRAD]
        assert isinstance(shard, DiskView)
        return shard
