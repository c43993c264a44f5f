"""The data loader that `initialize` returns: even across ranks, and resumable in mid-epoch.

An epoch is one order of all samples, dealt to the ranks like cards. After any batch the samples
used are therefore a prefix of that order, and its length is a position that means the same on any
number of ranks and at any batch size.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any

import torch
from torch.utils import data as torch_data

from zerocore.data.streams import Stream, StreamPeers, seed_generators
from zerocore.errors import UsageError
from zerocore.log import warn_once


class DataLoader:
    """Yields this rank's batches. Each pass over it is a new epoch, in a new order.

    Every rank gets as many batches: an uneven end is filled up with the epoch's first samples, or
    dropped under `drop_last`. The loader never draws from the global random generators.

    A `sampler` replaces the loader's own order and yields this rank's indices, as many on every
    rank. An iterable dataset is not shuffled, and resuming reads past the samples already used.
    Given `peers`, it may split itself by rank; otherwise it must yield the same on every rank.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        rank: int,
        world_size: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        sampler: Iterable[Any] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_workers: int = 0,
        pin_memory: bool = False,
        peers: StreamPeers | None = None,
        steps_taken: Callable[[], int] | None = None,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.rank = rank
        self.world_size = world_size
        self.collate_fn = collate_fn or torch_data.default_collate
        self.sampler = sampler
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self._peers = peers if world_size > 1 else None
        self._is_stream = isinstance(dataset, torch_data.IterableDataset) or not hasattr(
            dataset, "__getitem__"
        )
        self._check_arguments()

        self.epoch = 0
        self._position = 0  # Samples of this epoch that all ranks together have been given.
        self._resuming = False  # Whether the next batch follows a loaded position.
        self._steps_taken = steps_taken
        self._steps_at_start: int | None = None  # Of the last pass.

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        size = self._epoch_size()
        if size is None:
            raise TypeError("This loader has no length, since its dataset or sampler has none.")
        batches = size / (self.batch_size * self.world_size)
        return math.floor(batches) if self.drop_last else math.ceil(batches)

    def __iter__(self) -> Iterator[Any]:
        steps = self._steps_taken() if self._steps_taken else None
        if self._position and not self._resuming:  # The last pass was abandoned.
            # One that trained nothing was a look at the data, which other ranks may not have taken.
            was_look = steps is not None and steps == self._steps_at_start
            self.set_epoch(self.epoch if was_look else self.epoch + 1)
        self._resuming, self._steps_at_start = False, steps
        epoch, start, position = self.epoch, self._position, self._position
        for batch in self._torch_loader(epoch, start):
            position += self.batch_size * self.world_size
            self.epoch, self._position = epoch, position
            if self._ends_epoch(position):
                self.set_epoch(epoch + 1)
            yield batch
            if self._resuming:  # A checkpoint was loaded in the middle of this pass.
                yield from self
                return
        self.set_epoch(epoch + 1)
        if start and position == start:  # Nothing was left of the resumed epoch.
            yield from self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming the one about to be resumed keeps its position."""
        if not (self._resuming and epoch == self.epoch):
            self.epoch, self._position = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded: plain numbers, equal on all ranks."""
        return {
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self._position,
            "dataset_size": self._dataset_size(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position, which may come from another world size or batch size."""
        self.seed, self.epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._resuming = True
        if self._position and state["dataset_size"] != self._dataset_size():
            warn_once(
                f"The loader's position was saved for {state['dataset_size']} samples, but the "
                f"dataset now has {self._dataset_size()}. Its epoch starts again."
            )
            self._position = 0

    def _check_arguments(self) -> None:
        if self.batch_size < 1:
            raise UsageError(f"The batch size is {self.batch_size}. Use 1 or more.")
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"Rank {self.rank} is not one of {self.world_size} ranks.")
        if isinstance(self.dataset, torch_data.DataLoader | DataLoader):
            raise UsageError("The dataset is itself a loader. Pass its `.dataset` instead.")
        if self._is_stream and not isinstance(self.dataset, Iterable):
            raise UsageError(f"A {type(self.dataset).__name__} is no dataset: it has no samples.")
        if self._is_stream and self.sampler is not None:
            raise UsageError("An iterable dataset has no indices to sample. Drop the sampler.")
        if not self._is_stream and self.sampler is None and self._dataset_size() is None:
            raise UsageError("The dataset has no `__len__`. Add one, or pass a sampler.")
        if self._epoch_size() is not None and len(self) == 0:
            raise UsageError(
                f"{self._epoch_size()} samples give no batch of {self.batch_size} on each of "
                f"{self.world_size} ranks. Add samples, or switch off dropping the last batch."
            )

    def _dataset_size(self) -> int | None:
        return len(self.dataset) if isinstance(self.dataset, Sized) else None

    def _epoch_size(self) -> int | None:
        if self.sampler is None:
            return self._dataset_size()
        return len(self.sampler) * self.world_size if isinstance(self.sampler, Sized) else None

    def _ends_epoch(self, position: int) -> bool:
        size = self._epoch_size()
        if size is None or self._is_stream:  # A stream's length is only its own estimate.
            return False
        return size - position < (self.batch_size * self.world_size if self.drop_last else 1)

    def _torch_loader(self, epoch: int, start: int) -> torch_data.DataLoader[Any]:
        """Batches are cut here; torch fetches, collates and pins them."""
        options: dict[str, Any] = {
            "batch_size": None,
            "collate_fn": self.collate_fn,
            "pin_memory": self.pin_memory,
            # Without a generator of its own, torch draws the workers' seed from the global one.
            "generator": torch.Generator().manual_seed(_mix(self.seed, epoch)),
        }
        if self._is_stream:
            return torch_data.DataLoader(_AsDataset(self._stream_batches(epoch, start)), **options)
        positions = itertools.count(start, self.batch_size * self.world_size)
        seeds = (_mix(self.seed, epoch, position, self.rank) for position in positions)
        requests = zip(self._index_batches(epoch, start), seeds, strict=False)
        return torch_data.DataLoader(
            _BatchFetcher(self.dataset), sampler=requests, num_workers=self.num_workers, **options
        )

    def _index_batches(self, epoch: int, start: int) -> Iterator[list[Any]]:
        if self.sampler is None:
            order: Any = torch_data.DistributedSampler(self.dataset, 1, 0, self.shuffle, self.seed)
            order.set_epoch(epoch)
            return self._deal(iter(order), start, self.rank, self.world_size)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        own_indices = itertools.islice(self.sampler, start // self.world_size, None)
        return iter(torch_data.BatchSampler(own_indices, self.batch_size, self.drop_last))

    def _stream_batches(self, epoch: int, start: int) -> Iterator[list[Any]]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if (peers := self._peers) is None:
            return self._deal(self._open_stream(epoch), start, self.rank, self.world_size)
        seed, global_size = _mix(self.seed, epoch), self.batch_size * self.world_size
        stream = Stream(partial(self._open_stream, epoch), seed, global_size)
        index, size = peers.place(stream)
        batches = self._deal(stream.samples, start * size // self.world_size, index, size)
        if size == self.world_size:
            return batches
        return peers.even_out(batches, stream.again(), self.drop_last)

    def _open_stream(self, epoch: int) -> Iterator[Any]:
        if not self.num_workers:
            return iter(self.dataset)
        samples = torch_data.DataLoader(
            _AsDataset(self.dataset),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            generator=torch.Generator().manual_seed(_mix(self.seed, epoch)),
        )
        return iter(samples)

    def _deal(self, order: Iterator[Any], start: int, index: int, size: int) -> Iterator[list[Any]]:
        """Hand `index` of `size` from each of their batches, from position `start` of the order."""
        global_size = self.batch_size * size
        # Samples that are only read past must not disturb a generator that was just restored.
        with torch.random.fork_rng(devices=[], enabled=start > 0):
            first = list(itertools.islice(order, size))
            order = itertools.chain(first, order)
            next(itertools.islice(order, start, start), None)
        while batch := list(itertools.islice(order, global_size)):
            if len(batch) < global_size and self.drop_last:
                return
            batch += itertools.islice(itertools.cycle(first), -len(batch) % size)
            yield batch[index::size]


class RepeatingLoader:
    """An endless iterator that starts `loader` again whenever it runs out."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        for batch in self.data_iter:
            return batch
        self.data_iter = iter(self.loader)
        for batch in self.data_iter:
            return batch
        raise UsageError("The loader cannot repeat: it is empty, or can be iterated only once.")


class _BatchFetcher(torch_data.Dataset[list[Any]]):
    """Reads a batch's samples. Workers seed each batch, so that augmentation resumes exactly."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, request: tuple[list[Any], int]) -> list[Any]:
        indices, seed = request
        if torch_data.get_worker_info() is not None:
            seed_generators(seed)
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]


class _AsDataset(torch_data.IterableDataset[Any]):
    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def _unchanged(sample: Any) -> Any:
    return sample


def _mix(*numbers: int) -> int:
    """One 32-bit seed from several numbers."""
    return random.Random(repr(numbers)).getrandbits(32)
