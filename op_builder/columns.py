"""The ops on columns of row-major matrices, in plain torch: their definition and their fallback."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK = 1 << 20  # Elements at a time, which bounds the float64 temporaries.


class Strip(NamedTuple):
    """Some columns of a range of a matrix. The range may start and end in the middle of a row."""

    offset: int  # Where the range lies in a flat buffer.
    elements: range  # Of the matrix's flat form.
    mask: Tensor  # A bool for each column, on the host.

    def taken_before(self, element: int) -> int:
        """How many elements of these columns come before `element` in the matrix."""
        rows, column = divmod(element, len(self.mask))
        return rows * int(self.mask.sum()) + int(self.mask[:column].sum())


class ColumnMap:
    """Pairs strips of a flat buffer with a packed buffer, which has their elements end to end."""

    def __init__(self, strips: Sequence[Strip], flat_length: int) -> None:
        self.strips = strips
        self.flat_length = flat_length
        self.firsts = [strip.taken_before(strip.elements.start) for strip in strips]
        stops = [strip.taken_before(strip.elements.stop) for strip in strips]
        lengths = (stop - first for first, stop in zip(self.firsts, stops, strict=True))
        bounds = [0, *itertools.accumulate(lengths)]
        self.spans = [slice(*pair) for pair in itertools.pairwise(bounds)]  # In the packed buffer.
        self.length = bounds[-1]
        self.prepared: dict[Any, Any] = {}  # What each implementation makes of the map, once.


class ColumnSegment(NamedTuple):
    """A range of a matrix, and where the sums over its columns go."""

    values: Tensor  # Flat.
    start: int  # The place of its first element in the matrix's flat form.
    sums: Tensor  # float64, one for each column.


class Packed(NamedTuple):
    """A packed buffer, and which elements it has."""

    values: Tensor
    columns: ColumnMap


class Columns:
    """ZenFlow's ops. column_kernels.py overrides them, the last two only for the host."""

    @torch.no_grad()
    def gather(self, packed: Tensor, flat: Tensor, columns: ColumnMap) -> None:
        """Copy the map's elements from `flat` into `packed`, of the same dtype."""
        for block, index, part in _paired_blocks(flat, packed, columns):
            torch.index_select(block, 1, index, out=part)

    @torch.no_grad()
    def scatter(self, packed: Tensor, flat: Tensor, columns: ColumnMap) -> None:
        """Copy `packed` into the map's elements of `flat`, and leave the others alone."""
        for block, index, part in _paired_blocks(flat, packed, columns):
            block.index_copy_(1, index, part)

    @torch.no_grad()
    def sum_squares(self, segments: Sequence[ColumnSegment]) -> None:
        """Add each element's square to the sum of its column. No two segments share sums."""
        for values, start, sums in segments:
            for block, columns in _blocks(values, start, len(sums)):
                for rows in block.split(max(1, _BLOCK // len(sums))):
                    sums[columns] += rows.double().square().sum(0)

    @torch.no_grad()
    def repack(self, targets: Sequence[Packed], sources: Sequence[Packed]) -> None:
        """Fill `targets` from `sources`, which must have all their elements between them.

        All the maps have a strip for each of the same ranges.
        """
        flat = sources[0].values.new_empty(sources[0].columns.flat_length)
        for values, columns in sources:
            self.scatter(values, flat, columns)
        for values, columns in targets:
            self.gather(values, flat, columns)

    @torch.no_grad()
    def add_scaled(
        self, total: Tensor, parts: Sequence[Tensor], multipliers: Sequence[float], overwrite: bool
    ) -> None:
        """Add each part times its multiplier. Several in one call give the bits of a call each."""
        if overwrite:
            total.zero_()
        for part, multiplier in zip(parts, multipliers, strict=True):
            total.add_(part, alpha=multiplier)


def _blocks(values: Tensor, start: int, width: int) -> Iterator[tuple[Tensor, slice]]:
    """A range as rectangles, with their columns: a row's end, whole rows, a row's beginning."""
    first = start % width
    head = min(len(values), -first % width)
    tail = (len(values) - head) % width
    parts = values.split([head, len(values) - head - tail, tail])
    for part, column, count in zip(parts, (first, 0, 0), (head, width, tail), strict=True):
        if len(part):
            yield part.view(-1, count), slice(column, column + count)


def _paired_blocks(
    flat: Tensor, packed: Tensor, columns: ColumnMap
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each rectangle of `flat`, the columns to take from it, and their rectangle of `packed`."""
    for (offset, elements, mask), span in zip(columns.strips, columns.spans, strict=True):
        position, values = span.start, flat[offset : offset + len(elements)]
        for block, present in _blocks(values, elements.start, len(mask)):
            index = mask[present].nonzero()[:, 0].to(flat.device)
            part = packed[position : position + len(block) * len(index)]
            position += len(part)
            yield block, index, part.view(len(block), len(index))
