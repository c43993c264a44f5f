"""Moving flat buffers among a set of ranks: the interface, and its torch.distributed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Work(Protocol):
    """A backend's collective, or an event."""

    def wait(self) -> object:
        """Hold up the current stream until it is done."""


@dataclass(frozen=True)
class Transfer:
    """A collective that has started, with the buffers that it still uses."""

    outputs: Sequence[torch.Tensor]
    work: Work | None = None  # None: it is complete already.
    source: torch.Tensor | None = None

    def finish(self) -> Sequence[torch.Tensor]:
        """The outputs, ready for the current stream to read."""
        if self.work is not None:
            self.work.wait()
        return self.outputs


class Group:
    """Ranks that exchange buffers by the backend's collectives. A group of one needs no backend."""

    #: Whether a rank can gather without its peers' help.
    reads_peers_directly = False

    def __init__(self, ranks: tuple[int, ...], process_group: dist.ProcessGroup | None) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(dist.get_rank())
        self.device = get_accelerator().device()
        self._process_group = process_group

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A buffer that this group can send from."""
        return torch.empty(numel, dtype=dtype, device=self.device)

    def locate(self, buffer: torch.Tensor) -> Any:
        """What peers must be told before they can receive from `buffer`."""
        return None

    def start_gather(
        self, whole: torch.Tensor, shard: torch.Tensor, locations: Mapping[int, Any]
    ) -> Transfer:
        """Fill `whole` with all ranks' shards. `shard` may be this rank's part of `whole`."""
        if self.size == 1:
            if whole.data_ptr() != shard.data_ptr():
                whole.copy_(shard)
            return Transfer([whole])
        work = _all_gather(
            as_bytes(whole), as_bytes(shard), group=self._process_group, async_op=True
        )
        return Transfer([whole], work, shard)

    def map_shards(self, shard: torch.Tensor, locations: Mapping[int, Any]) -> torch.Tensor | None:
        """All ranks' shards as one tensor that follows them, if that can be had without a copy."""
        return None

    def unsent(self, owned: Sequence[range], rank: int) -> range:
        """The range that `rank` leaves out of the buffer it reduces, and adds to the sum itself."""
        return range(0)

    def start_reduce(
        self,
        staged: torch.Tensor | None,
        dtype: torch.dtype,
        owned: Sequence[range],
        locations: Mapping[int, Any],
    ) -> Transfer:
        """Sum the ranks' buffers. The outputs and the `unsent` part add up to this rank's range.

        `owned` gives each rank's range: either all are the whole buffer, or they tile it.
        `locations` has the ranks that contribute; on the others `staged` is None.
        """
        numel = max(span.stop for span in owned)
        if staged is None:
            staged = self.empty(numel, dtype).zero_()
        if len(owned[0]) == numel:
            return self.start_all_reduce(staged)
        if list(owned) != sorted(owned, key=lambda span: span.start):
            staged = torch.cat([staged[span.start : span.stop] for span in owned])
        total = self.empty(len(owned[0]), dtype)
        work = _reduce_scatter(total, staged, group=self._process_group, async_op=True)
        return Transfer([total], work, staged)

    def start_all_reduce(self, buffer: torch.Tensor) -> Transfer:
        """Replace every rank's buffer with their sum, through the backend."""
        if self.size == 1:
            return Transfer([buffer])
        return Transfer([buffer], dist.all_reduce(buffer, group=self._process_group, async_op=True))

    def broadcast(self, buffer: torch.Tensor, source: int) -> None:
        """Overwrite a flat buffer with the one on global rank `source`."""
        if self.size > 1 and buffer.numel():
            dist.broadcast(as_bytes(buffer), source, group=self._process_group)

    def barrier(self) -> None:
        """Wait for the group's other ranks, without serving anyone."""
        if self.size > 1:
            token = torch.zeros(1, device=self.device)
            dist.all_reduce(token, group=self._process_group)
            token.item()

    def through_backend(self) -> "Group":
        """The same ranks, moving all buffers through torch.distributed."""
        return self

    def trim(self) -> None:
        """Give back the memory that was kept for reuse."""


def as_bytes(buffer: torch.Tensor) -> torch.Tensor:
    """Backends differ in the dtypes that they move, and all move bytes."""
    return buffer.view(torch.uint8)
