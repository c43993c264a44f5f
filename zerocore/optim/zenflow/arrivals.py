"""Fetching a bucket's gradients and adding them to the window's sum, which the worker does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from zerocore.accelerator.interface import Event
from zerocore.op_builder import ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.transfers import download


class Addend(NamedTuple):
    """What becomes of a step's gradient."""

    multiplier: float
    spans: list[slice]  # Of the used parameters, in the packed buffers.
    are_first: list[bool]  # Whether each is the first of its window, and so overwrites.


class _Arrival(NamedTuple):
    addend: Addend
    values: torch.Tensor
    downloaded: Event


class Arrivals:
    """The host is short of bandwidth, so 16-bit gradients wait to be added in pairs.

    That saves half the passes over the sum, and changes no bit.
    """

    def __init__(self, buffers: Sequence[torch.Tensor]) -> None:
        self._buffers = buffers
        self._waiting: list[_Arrival] = []

    @property
    def is_full(self) -> bool:
        return len(self._waiting) == len(self._buffers)

    def fetch(
        self, addend: Addend, gradient: torch.Tensor, columns: ColumnMap, ready: Event
    ) -> None:
        """Start downloading the map's elements, into the next buffer."""
        values = self._buffers[len(self._waiting)][: columns.length]
        self._waiting.append(_Arrival(addend, values, download(values, gradient, columns, ready)))

    def add_to(self, total: torch.Tensor) -> None:
        """Add all that were fetched."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        waiting[-1].downloaded.synchronize()
        are_alike = all(each.addend.spans == waiting[0].addend.spans for each in waiting)
        are_alike &= not any(any(each.addend.are_first) for each in waiting[1:])
        for together in [waiting] if are_alike else [[each] for each in waiting]:
            first, multipliers = together[0].addend, [each.addend.multiplier for each in together]
            for span, is_first in zip(first.spans, first.are_first, strict=True):
                parts = [each.values[span] for each in together]
                ops_for(total.device).columns.add_scaled(total[span], parts, multipliers, is_first)
