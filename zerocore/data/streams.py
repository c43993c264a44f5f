"""Iterable datasets, which may yield all samples on every rank, or only this rank's own.

Nothing says which, so the ranks compare how their streams begin. Those that have the same stream
deal it among themselves. If there are several streams, the ranks also agree on the size of each
batch, since one stream may end before another.
"""

import io
import itertools
import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import xxhash

from zerocore.comm.control import Control
from zerocore.errors import UsageError

_MOST_COMPARED = 16  # Samples.


class Stream:
    """One epoch's samples on this rank. Up to `most_ahead` of them are read at once."""

    def __init__(
        self, open_stream: Callable[[], Iterator[Any]], seed: int, most_ahead: int
    ) -> None:
        self._open = open_stream
        with _seeded(seed):  # Or a shuffle or an augmentation would make one stream look like many.
            rest = open_stream()
            self.head = list(itertools.islice(rest, min(most_ahead, _MOST_COMPARED)))
        self.samples = itertools.chain(self.head, rest)

    def again(self) -> Iterator[Any]:
        """The samples over and over. A stream that can be read only once repeats its head."""
        while self.head:
            stream = self._open()
            yield from list(itertools.islice(stream, 1)) or self.head
            yield from stream


class StreamPeers:
    """The ranks that get different samples, and what this one has learnt of their streams."""

    def __init__(self, control: Control, ranks: Sequence[int]) -> None:
        self._control, self._ranks = control, ranks
        self._sharing: list[int] = []  # The ranks with this one's stream, once that is known.

    def place(self, stream: Stream) -> tuple[int, int]:
        """This rank's index among those with its stream, and their number. Collective at first."""
        if not self._sharing:
            self._compare(_digest(stream.head) if stream.head else None)
        return self._sharing.index(self._control.rank), len(self._sharing)

    def even_out(
        self, batches: Iterator[list[Any]], spare: Iterator[Any], drop_last: bool
    ) -> Iterator[list[Any]]:
        """Fill the batches up from `spare` until all streams have ended, or stop with the first."""
        while True:
            batch = next(batches, [])
            size = -self._control.max(-len(batch)) if drop_last else self._control.max(len(batch))
            if not size:
                return
            yield batch + list(itertools.islice(spare, int(size) - len(batch)))

    def _compare(self, own: int | None) -> None:
        if threading.current_thread() is not threading.main_thread():  # A prefetcher's.
            self._control = self._control.for_background_threads()
        digests = self._control.all_gather_object(own)
        empty = [rank for rank in self._ranks if digests[rank] is None]
        if 0 < len(empty) < len(self._ranks):
            raise UsageError(
                f"The dataset gives rank {empty[0]} no samples, though other ranks have some. "
                "Split it into at least as many parts as there are ranks, or not at all."
            )
        self._sharing = [rank for rank in self._ranks if digests[rank] == own]


class _SamplePickler(pickle.Pickler):
    """Leaves out what differs between equal samples: tensors' addresses, and the order of sets."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().flatten()
            return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else None


def _digest(samples: list[Any]) -> int:
    pickler = _SamplePickler(stream := io.BytesIO())
    pickler.fast = True  # Or it would matter which equal values are one object.
    for sample in samples:
        with suppress(Exception):  # What cannot be pickled cannot tell streams apart.
            pickler.dump(sample)
    return xxhash.xxh3_64_intdigest(stream.getvalue())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A block in which the host's global generators start from `seed`. It restores them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_generators(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_generators(seed: int) -> None:
    """Seed the host's global generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
