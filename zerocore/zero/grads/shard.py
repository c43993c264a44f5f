"""A bucket's gradient shard: the sum of its reduce-scatters since the last update."""

import math
from collections import deque
from collections.abc import Callable, Sequence

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.op_builder import Part, Probe, Unpacked, ops_for
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import GRAD, Store, Tier


class GradientShard:
    """Adds to a store's GRAD. If that is on the host, gradients stream there during backward."""

    def __init__(self, store: Store) -> None:
        self.declared = store.declared[GRAD]
        #: A bit for each parameter that has a gradient on some rank.
        self.used = 0
        self.used_before = 0  # The same, for all earlier updates.
        #: The narrowest dtype that is known to hold the sum exactly.
        self.lossless_dtype = self.declared.dtype
        self._store = store
        self._is_empty = True  # Then the next addition overwrites, which saves a pass.
        self._probes: list[Probe] = []
        self._downloads: deque[tuple[Event, torch.Tensor | None]] = deque()
        self._wait_for_reader: Callable[[], None] | None = None

    def add(self, parts: Sequence[Part], are_borrowed: bool) -> None:
        """Add a reduce-scatter's parts. Borrowed ones may change once this returns."""
        self.reclaim()
        if self._store.tier(GRAD) is Tier.HOST:
            self._download(parts, are_borrowed)
            return
        is_copy = self._is_empty and len(parts) == 1
        is_narrower = parts[0].dtype.itemsize < self.declared.dtype.itemsize
        self.lossless_dtype = parts[0].dtype if is_copy and is_narrower else self.declared.dtype
        self._accumulate(parts)

    def wait_for_downloads(self) -> None:
        """Have the shard hold all that was added."""
        while self._downloads:
            event, landed = self._downloads.popleft()
            event.synchronize()
            if landed is not None:
                self._accumulate([landed])

    def add_used(self, bits: int) -> None:
        """Note the parameters that some rank has sent a gradient for."""
        self.used |= bits

    def mark_used(self, index: int) -> None:
        """Give an unused parameter a gradient of zeros, for the caller to edit."""
        self.reclaim()
        if self._is_empty:
            self._store[GRAD].zero_()
        self._is_empty, self.lossless_dtype = False, self.declared.dtype
        self.used |= 1 << index

    def mark_unused(self, index: int) -> None:
        """Drop one parameter's gradient."""
        if self.used >> index & 1:
            self._store.fragments(GRAD)[index].zero_()
            self.used &= ~(1 << index)

    def clear(self) -> None:
        """Forget the gradient. No download may be under way."""
        self.used_before |= self.used
        self.used, self._is_empty = 0, True
        self._probes.clear()
        self._store.free_transient()

    def lend(self, wait_for_reader: Callable[[], None]) -> None:
        """Leave the elements as they are until that function has returned."""
        self._wait_for_reader = wait_for_reader

    def reclaim(self) -> None:
        """End a `lend`."""
        if self._wait_for_reader is not None:
            self._wait_for_reader()
            self._wait_for_reader = None

    def note_sent(self, probe: Probe | None) -> None:
        """Keep evidence of this rank's own gradients, since a sum cannot tell whose NaN it was."""
        if probe is not None:
            self._probes.append(probe)

    def sent_non_finite(self) -> bool:
        """Whether this rank has contributed an Inf or a NaN. Waits for the device."""
        return not all(map(math.isfinite, self._probes))

    def _accumulate(self, parts: Sequence[Part]) -> None:
        total = self._store[GRAD]
        self.note_sent(ops_for(total.device).accumulate(total, parts, self._is_empty))
        self._is_empty = False

    def _download(self, parts: Sequence[Part], are_borrowed: bool) -> None:
        accelerator, declared, total = get_accelerator(), self.declared, parts[0]
        if len(parts) > 1 or isinstance(total, Unpacked) or are_borrowed:
            total = torch.empty(declared.numel, dtype=declared.dtype, device=accelerator.device())
            self.note_sent(ops_for(total.device).accumulate(total, parts, True))
        self.wait_for_downloads()
        if self._is_empty and total.dtype == declared.dtype:
            self._downloads.append((host_copies().to_host(self._store[GRAD], total), None))
            self._is_empty = False
        else:
            landed = accelerator.empty_host(len(total), total.dtype, declared.is_pinned, True)
            self._downloads.append((host_copies().to_host(landed, total), landed))
