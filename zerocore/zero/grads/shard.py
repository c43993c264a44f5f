"""A bucket's gradient shard: the sum of its reduce-scatters since the last update."""

import math
from collections.abc import Sequence

import torch

from zerocore.accelerator import get_accelerator
from zerocore.op_builder import Part, Probe, Unpacked, ops_for
from zerocore.zero.grads.downloads import Downloads
from zerocore.zero.store import GRAD, Store, Tier


class GradientShard:
    """Adds to a store's GRAD. If that is on the host, gradients stream there during backward."""

    def __init__(self, store: Store) -> None:
        self.declared = store.declared[GRAD]
        #: A bit for each parameter that has a gradient on some rank.
        self.used = 0
        self.used_before = 0  # The same, for all earlier updates.
        self.downloads = Downloads(self.declared.is_pinned)
        self._store = store
        self._is_empty = True  # Then the next addition overwrites, which saves a pass.
        self._probes: list[Probe] = []

    def add(self, parts: Sequence[Part], are_borrowed: bool) -> None:
        """Add a reduce-scatter's parts. Borrowed ones may change once this returns."""
        if self._store.tier(GRAD) is Tier.HOST:
            self._download(parts, are_borrowed)
        else:
            self._accumulate(parts)

    def wait_for_downloads(self) -> None:
        """Have the shard hold all that was added."""
        self.downloads.finish()

    def release_download(self) -> None:
        """Let go of the memory that the last addition took on its way to the shard."""
        if self._store.tier(GRAD) is Tier.HOST:
            self.downloads.release_source()
        else:
            self.wait_for_downloads()

    def add_used(self, bits: int) -> None:
        """Note the parameters that some rank has sent a gradient for."""
        self.used |= bits

    def mark_used(self, index: int) -> None:
        """Give an unused parameter a gradient of zeros, for the caller to edit."""
        if self._is_empty:
            self._store[GRAD].zero_()
        self._is_empty = False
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
        self.downloads.start(self._store[GRAD], total, overwrite=self._is_empty)
        self._is_empty = False
