"""Cutting each rank's batches among the ranks of its sequence-parallel group."""

from collections import deque
from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from zerocore.errors import UsageError

IGNORED = -100  # The label that counts for nothing.

Batch = dict[str, Any]


class UlyssesSPDataLoaderAdapter:
    """Wraps a loader that gives each rank another batch. The group plays them all, in rank order.

    Each rank gets its part of the tokens, on the host, with `shift_labels` in place of `labels`.
    """

    def __init__(
        self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any = None
    ) -> None:
        self.dl = dl
        self._rank, self._group, self._size = sp_rank, sp_group, sp_world_size
        self._batches: Iterator[Any] | None = None
        self._waiting: deque[Any] = deque()
        self._to_skip = 0
        self._fetches = 0  # In this epoch.
        self._has_fetched_all = False  # Whether every rank's loader has given its length.

    def __len__(self) -> int:
        return len(self.dl) * self._size

    def __iter__(self) -> "UlyssesSPDataLoaderAdapter":
        if self._is_at_end:  # Trainer takes `len` batches, and never meets StopIteration.
            self._rewind()
        return self

    def __next__(self) -> Batch:
        count, self._to_skip = self._to_skip + 1, 0
        for _ in range(count):
            if not self._waiting:
                self._fetch()
            if not self._waiting:
                self._rewind()
                raise StopIteration
            batch = self._waiting.popleft()
        if self._has_fetched_all and hasattr(self.dl, "end_of_dataloader"):
            self.dl.end_of_dataloader = self._is_at_end  # accelerate updates whenever it is set.
        return cut(batch, self._rank, self._size)

    def skip(self, count: int) -> None:
        """Leave out the next so many batches, as a resumed run does."""
        self._to_skip = count

    @property
    def batch_sampler(self) -> Any:
        """Trainer tells it the epoch."""
        return getattr(self.dl, "batch_sampler", None)

    def set_epoch(self, epoch: int) -> None:
        """For a loader that shuffles by it."""
        if hasattr(self.dl, "set_epoch"):
            self.dl.set_epoch(epoch)

    @property
    def _is_at_end(self) -> bool:
        return self._has_fetched_all and not self._waiting

    def _rewind(self) -> None:
        self._batches, self._fetches, self._has_fetched_all = None, 0, False

    def _fetch(self) -> None:
        if self._batches is None:
            self._batches = iter(self.dl)
        own = next(self._batches, None)
        if isinstance(own, Mapping):  # A view would be pickled with all of its storage.
            own = {k: v.to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in own.items()}
        self._fetches += 1
        is_last = own is None or self._fetches == length_hint(self.dl)
        by_rank: list[Any] = [None] * self._size
        dist.all_gather_object(by_rank, (own, is_last), self._group)
        self._waiting.extend(batch for batch, _ in by_rank if batch is not None)
        self._has_fetched_all = all(is_last for _, is_last in by_rank)


def cut(batch: Any, rank: int, size: int) -> Batch:
    """One rank's tokens, after padding on the right to a multiple of `size`."""
    tokens = batch.get("input_ids") if isinstance(batch, dict) else None
    if not isinstance(tokens, Tensor) or tokens.ndim != 2:
        raise UsageError(
            "Sequence parallelism needs batches that are dicts, with input_ids of the shape "
            "[batch, tokens]. Have the loader's collate_fn make those."
        )
    (rows, length), batch = tokens.shape, dict(batch)
    more = -length % size
    if (labels := batch.pop("labels", None)) is not None and "shift_labels" not in batch:
        if labels.shape != tokens.shape:
            raise UsageError(
                f"labels has the shape {list(labels.shape)}, and input_ids {list(tokens.shape)}. "
                "Sequence parallelism needs a label for each token."
            )
        batch["shift_labels"] = pad(labels[:, 1:], (0, 1), value=IGNORED)
    if (positions := batch.get("position_ids")) is None:
        positions = torch.arange(length, device="cpu")
    batch["position_ids"] = positions.expand(rows, length)

    def own_part(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[:2] != (rows, length):
            return _with_longer_last_document(name, value, more)
        # Under causal attention no real token sees these, so they need no mask of their own.
        filler = value[:, -1:].repeat_interleave(more, 1)
        if name == "shift_labels":
            filler.fill_(IGNORED)
        elif name == "position_ids":
            filler += torch.arange(1, more + 1, device="cpu")
        return torch.cat([value, filler], 1).chunk(size, 1)[rank].contiguous()

    return {name: own_part(name, value) for name, value in batch.items()}


def _with_longer_last_document(name: str, value: Any, more: int) -> Any:
    """Flash attention's own account of packed documents, which a collator may have added."""
    if name in ("cu_seq_lens_q", "cu_seq_lens_k"):
        return torch.cat([value[:-1], value[-1:] + more])
    return value + more if name in ("max_length_q", "max_length_k") else value
