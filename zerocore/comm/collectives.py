"""How bytes move: the collectives on flat buffers, in the form that GPU ranks use with NCCL.

gloo.py and shared_memory/ override what CPU ranks do better another way, and two_level.py what
several hosts do. When a collective may start is not decided here, but in order.py.
"""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm.channel import Channel
from zerocore.comm.gradient_buffer import GradientBuffer
from zerocore.comm.order import Order
from zerocore.comm.traffic import counted
from zerocore.comm.world import Ranks
from zerocore.op_builder import Part
from zerocore.torch_internals import all_gather_single, reduce_scatter_single

Output = TypeVar("Output")


class Work(Protocol):
    """A backend's collective, or an event."""

    def wait(self) -> object:
        """Hold up the current stream until it is done."""


@dataclass(frozen=True)
class Handle(Generic[Output]):
    """A collective that has been launched, with the buffers that it still uses."""

    output: Output
    work: Work | None = None  # None: it is complete already.
    input: torch.Tensor | None = None
    channel: Channel | None = None  # Of its ranks, to name one that is lost.

    def wait(self) -> Output:
        """The output, ready for the current stream to read."""
        try:
            # Once a rank is lost this may never end, and only cleaning up still asks.
            if self.work is not None and not (self.channel and self.channel.failure):
                self.work.wait()
        except RuntimeError as error:
            if self.channel is not None:
                self.channel.raise_if_rank_lost(error)
            raise
        return self.output


class Passes:
    """Told when shards are read and written, which only a one-sided transport must keep apart."""

    def begin(self) -> None:
        """This rank begins to read its peers' shards. Calls may nest."""

    def end(self) -> None:
        """It has finished."""

    def before_write(self) -> None:
        """The script may write to this rank's shard, without a word to the peers."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """`begin` and `end` as a block."""
        self.begin()
        try:
            yield
        finally:
            self.end()


class Collectives:
    """The collectives among an order's ranks, or among a `subgroup` of them."""

    #: Whether a rank can all-gather registered shards without its peers' help.
    is_one_sided = False
    passes = Passes()

    def __init__(
        self,
        order: Order,
        process_groups: Mapping[Ranks, dist.ProcessGroup],
        reduce_groups: Mapping[Ranks, dist.ProcessGroup] | None = None,
    ) -> None:
        """With `reduce_groups`, a prefetched all-gather does not queue behind a reduce-scatter."""
        self.order = order
        self.device = get_accelerator().device()
        self._process_groups = process_groups
        self._reduce_groups = process_groups if reduce_groups is None else reduce_groups
        self._select(order.ranks)

    @property
    def name(self) -> str:
        """The transport, for people to read."""
        return get_accelerator().communication_backend_name()

    @property
    def is_alone(self) -> bool:
        """Whether this is a single rank, which needs no backend."""
        return self._process_group is None

    def subgroup(self, ranks: Ranks) -> "Collectives":
        """The same transport among fewer ranks."""
        subgroup = copy.copy(self)
        subgroup._select(ranks)
        return subgroup

    def through_backend(self) -> "Collectives":
        """The same ranks, moving all buffers through torch.distributed."""
        return self

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A buffer on the device that these ranks can send from."""
        return torch.empty(numel, dtype=dtype, device=self.device)

    @counted
    def all_gather(self, shard: torch.Tensor, reuse: bool = False) -> Handle[torch.Tensor]:
        """All ranks' shards, end to end. `reuse` says that the last output was only read."""
        if self.is_alone:
            return Handle(shard)
        return self.all_gather_into(self.empty(self.size * len(shard), shard.dtype), shard)

    @counted
    def all_gather_into(self, output: torch.Tensor, shard: torch.Tensor) -> Handle[torch.Tensor]:
        """Fill `output` with all ranks' shards. `shard` may be this rank's part of it."""
        if self.is_alone:
            return Handle(output)
        buffers = as_bytes(output), as_bytes(shard)
        work = all_gather_single(*buffers, group=self._process_group, async_op=True)
        return Handle(output, work, shard, self.order.channel)

    def gradient_buffer(
        self, spans: Sequence[range], shards: Sequence[range], dtype: torch.dtype
    ) -> GradientBuffer:
        """What `reduce_scatter` takes, which packs gradients as this transport wants them."""
        return GradientBuffer(spans, shards, dtype, self.empty)

    def describe(self, buffer: GradientBuffer) -> Any:
        """What the peers must be told of a packed buffer, for their `reduce_scatter`."""
        return None

    @counted
    def reduce_scatter(
        self, buffer: GradientBuffer, is_packed: bool, senders: Mapping[int, Any]
    ) -> Handle[list[Part]]:
        """Sum the gradients of `senders`. The output's parts add up to this rank's shard.

        `senders` has what `describe` gave on each of them. Unless `is_packed`, this rank's
        buffer is left alone, and it adds nothing.
        """
        packed = buffer.take()[0] if is_packed else None
        if packed is None:
            packed = self.empty(buffer.numel, buffer.dtype).zero_()
        if buffer.is_replicated or self.is_alone:
            return Handle([packed], self.all_reduce(packed).work, None, self.order.channel)
        if not buffer.is_in_rank_order:
            packed = torch.cat([packed[shard.start : shard.stop] for shard in buffer.shards])
        return self._reduce_scatter_flat(packed)

    @counted
    def all_reduce(self, buffer: torch.Tensor) -> Handle[torch.Tensor]:
        """Replace every rank's buffer with their sum."""
        if self.is_alone:
            return Handle(buffer)
        return Handle(buffer, dist.all_reduce(buffer, group=self._process_group, async_op=True))

    @counted
    def all_to_all(
        self,
        output: torch.Tensor,
        source: torch.Tensor,
        output_sizes: list[int],
        source_sizes: list[int],
    ) -> Handle[torch.Tensor]:
        """Send each peer its run of `source`, and receive one. This rank's own runs are empty."""
        work = dist.all_to_all_single(
            output, source, output_sizes, source_sizes, self._process_group, async_op=True
        )
        return Handle(output, work, source, self.order.channel)

    @counted
    def broadcast(self, buffer: torch.Tensor, source: int) -> None:
        """Overwrite a flat buffer with the one on global rank `source`."""
        if not self.is_alone and buffer.numel():
            dist.broadcast(as_bytes(buffer), source, group=self._process_group)

    def barrier(self, call: str) -> None:
        """Wait for these ranks. Only a barrier of all the order's ranks serves anyone meanwhile."""
        if self.size == len(self.order.ranks):
            self.order.barrier(call)
        elif not self.is_alone:
            self.order.note_barrier()
            token = torch.zeros(1, device=self.device)
            dist.all_reduce(token, group=self._process_group)
            token.item()

    # A one-sided transport needs the rest.

    def register_shards(self, call: str, shards: Mapping[Hashable, torch.Tensor]) -> None:
        """Name the lasting buffers from `empty` that all-gathers will read. Collective."""

    @contextmanager
    def writing_shards(self, call: str) -> Iterator[None]:
        """A block that these ranks enter together, and in which none reads another's shards."""
        self.barrier(call)
        yield

    @contextmanager
    def reading_shards(self, call: str) -> Iterator[None]:
        """A block that follows writes on these ranks, and whose all-gathers see all of them."""
        yield

    def unregister_shards(self) -> None:
        """Undo `register_shards`."""

    def trim(self) -> None:
        """Give back the memory that `empty` keeps for reuse."""

    def _reduce_scatter_flat(self, packed: torch.Tensor) -> Handle[list[Part]]:
        output = self.empty(len(packed) // self.size, packed.dtype)
        work = reduce_scatter_single(output, packed, group=self._reduce_group, async_op=True)
        return Handle([output], work, packed, self.order.channel)

    def _select(self, ranks: Ranks) -> None:
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(self.order.rank)
        self._process_group = self._process_groups.get(ranks)
        self._reduce_group = self._reduce_groups.get(ranks)
        assert self._process_group is not None or self.size == 1


def as_bytes(buffer: torch.Tensor) -> torch.Tensor:
    """Backends differ in the dtypes that they move, and all move bytes."""
    return buffer.view(torch.uint8)
