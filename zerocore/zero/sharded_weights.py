"""A bucket's weights at stage 3: whole only while they are needed.

Note [Releasing]
----------------
Each gather fills a new buffer, and releasing only drops our references to it. A view that has
escaped, such as a slice that a block returned, keeps the old buffer alive. So releasing too early
can cost memory or another gather, but can never leave a tensor pointing at freed memory.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Group, Transfer
from zerocore.phases import phase
from zerocore.zero import released
from zerocore.zero.host_copies import host_copies
from zerocore.zero.plan import BucketPlan
from zerocore.zero.registry import Entry
from zerocore.zero.weights import Weights, changed_error, checked_value


class ShardedWeights(Weights):
    """Weights whose parameters are empty between uses; see Note [Releasing].

    `prefetch` starts a gather, `bind` completes it and fills the parameters, and `release` empties
    them. A *pinned* parameter has storage of its own, and both leave it alone.
    """

    def __init__(
        self,
        plan: BucketPlan,
        groups: Mapping[tuple[int, ...], Group],
        coordinator: Coordinator,
        key: tuple[int, int, int],
        position: int,
    ) -> None:
        super().__init__(plan, groups, coordinator, key, position)
        self.whole: torch.Tensor | None = None  # Set while the parameters are bound to it.
        self.locations: Mapping[int, Any] = {}
        self.pins: Counter[int] = Counter()
        self._incoming: Transfer | None = None
        self._versions: list[int] = []
        self._mapped: torch.Tensor | None = None  # A whole that follows the shards.
        self._placeholders = [self.group.empty(0, entry.dtype) for entry in self.entries]
        coordinator.offer(("gather", key), self._run_gather)

    @property
    def is_all_pinned(self) -> bool:
        """Whether every parameter has its elements without a gather."""
        return len(self.pins) == len(self.entries)

    @property
    def needs_no_peers(self) -> bool:
        """Whether this rank can gather by itself."""
        return self.group.size == 1 or (self.group.reads_peers_directly and not self.is_on_host)

    def adopt_parameters(self) -> None:
        self._mapped = None
        self._empty_parameters()

    def stop_reading_peers(self) -> None:
        """Gather through the backend from now on, so that a peer may drop its shard at any time."""
        self.group, self._mapped = self.group.through_backend(), None

    def prefetch(self, backward: bool) -> None:
        """Start gathering, unless the weights are here or on their way."""
        if self.whole is not None or self._incoming is not None:
            return
        if self.needs_no_peers:
            self._incoming = self._start_gather()
        else:
            position = -2 * self.position - 1 if backward else self.position
            self.coordinator.request(("gather", self.key), backward, position)

    def bind(self, backward: bool) -> None:
        """Give the parameters their elements."""
        self._check_dtypes()
        self.whole = self._fetch(backward)
        with torch.inference_mode(False):
            for index, entry in self._unpinned():
                released.restore(entry.parameter, self._view(self.whole, index), watch=True)
        self._versions = self._current_versions()

    def release(self) -> None:
        """Empty the parameters. Edited ones stay until `settle`, when no peer is reading."""
        if self._incoming is not None:
            self._incoming.finish()
            self._incoming = None
        if self.whole is not None and not self._edited():
            self._empty_parameters()

    def read(self, index: int) -> torch.Tensor:
        if not released.is_released(self.entries[index].parameter):
            return super().read(index)
        return self._view(self._fetch(backward=False), index)

    def write(self, index: int, value: torch.Tensor) -> None:
        super().write(index, value)
        parameter = self.entries[index].parameter
        if not released.is_released(parameter):
            parameter.detach().copy_(value.detach())

    def settle(self) -> None:
        self._check_dtypes()
        self.release()
        if self.is_on_host:
            host_copies().finish_uploads()
        if self.whole is not None:
            for index in self._edited():
                super().write(index, checked_value(self.entries[index]))
            self._mapped = None  # Its edited pages no longer follow the shards.
            self._empty_parameters()

    def pin(self, indices: list[int]) -> None:
        """Give some parameters a private copy of their value, until as many calls to `unpin`."""
        whole = None
        for index in indices:
            parameter = self.entries[index].parameter
            if not self.pins[index]:
                if whole is None:
                    whole = self._fetch(backward=False) if self.whole is None else self.whole
                value = self._view(whole, index).to(parameter.dtype, copy=True)
                released.restore(parameter, value)
            self.pins[index] += 1

    def unpin(self, index: int) -> None:
        """Undo one `pin`. Edits that were not passed to `write` are dropped."""
        self.pins[index] -= 1
        if self.pins[index]:
            return
        del self.pins[index]
        parameter = self.entries[index].parameter
        if self.whole is None:
            released.release(parameter, parameter.new_empty(0))
        else:
            released.restore(parameter, self._view(self.whole, index), watch=True)

    def buffers(self) -> list[torch.Tensor]:
        """The whole weights that are here or on their way, for a memory report."""
        incoming = self._incoming.outputs if self._incoming else ()
        return [tensor for tensor in (self.whole, *incoming) if tensor is not None]

    def _current_versions(self) -> list[int]:
        with released.as_plain_tensors():
            return [entry.parameter._version for entry in self.entries]

    def _check_dtypes(self) -> None:
        """`Module.to` casts a released parameter without touching its shards."""
        with released.as_plain_tensors():
            for entry in self.entries:
                if entry.parameter.dtype != entry.dtype:
                    raise changed_error(entry, entry.parameter.dtype, entry.shape)

    def _fetch(self, backward: bool) -> torch.Tensor:
        with phase("communication"):
            self.prefetch(backward)
            assert self._incoming is not None
            (whole,), self._incoming = self._incoming.finish(), None
        return whole

    def _run_gather(self, askers: Mapping[int, Any]) -> None:
        if self.coordinator.rank in askers:
            self._incoming = self._start_gather()
        elif any(rank in askers for rank in self.group.ranks):
            self._start_gather().finish()

    def _start_gather(self) -> Transfer:
        if self.group.size == 1 and not self.is_on_host:
            return Transfer([self.kept])
        with torch.inference_mode(False):
            if self.group.reads_peers_directly and not self.is_on_host:
                if self._mapped is None or self._versions != self._current_versions():
                    self._mapped = self.group.map_shards(self.kept, self.locations)
                if self._mapped is not None:
                    return Transfer([self._mapped])
            whole = self.group.empty(self.plan.numel, self.plan.dtype)
            if not self.is_on_host:
                return self.group.start_gather(whole, self.kept, self.locations)
            own_part = whole[self.kept_range.start : self.kept_range.stop]
            uploaded = host_copies().to_device(own_part, self.kept)
            if self.group.size == 1:
                return Transfer([whole], uploaded)
            with host_copies().behind_uploads():
                return self.group.through_backend().start_gather(whole, own_part, {})

    def _view(self, whole: torch.Tensor, index: int) -> torch.Tensor:
        span = self.plan.spans[index]
        return self.entries[index].unflatten(whole[span.start : span.stop])

    def _unpinned(self) -> list[tuple[int, Entry]]:
        return [(index, entry) for index, entry in enumerate(self.entries) if not self.pins[index]]

    def _edited(self) -> list[int]:
        return [
            index
            for index, entry in self._unpinned()
            if entry.parameter._version != self._versions[index]
            or released.data_was_used(entry.parameter)
        ]

    def _empty_parameters(self) -> None:
        self.whole = None
        for index, entry in self._unpinned():
            released.release(entry.parameter, self._placeholders[index])
