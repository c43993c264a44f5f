"""Reading tensors that tensor parallelism has split, whole or cut in another way.

A saved array has the ranks' parts end to end, each row-major. Seen as a matrix whose rows end where
the split dimension begins, each part is a band of columns.
"""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import torch

from zerocore.checkpoint.manifest import Parts, Record
from zerocore.parallel.tensor.splits import Split

#: Gives the elements of a flat range.
Read = Callable[[int, int], torch.Tensor]

_RUN = 2**22  # Elements that are read at once.


class PartOf(Record):
    """One rank's part of a record, with the shape and the lengths of that part."""

    whole: Record
    cut: Parts
    index: int

    @classmethod
    def of(cls, whole: Record, split: Split) -> "PartOf":
        cut, shape = parts_of(split), list(whole.shape or ())
        shape[cut.dim] = cut.sizes[split.index]
        total = whole.arrays["value"].numel
        own = len(bands(split.shape, cut, total)[split.index]) * rows(split.shape, cut)
        arrays = {
            name: array.model_copy(update={"numel": own}) if is_split(whole, name) else array
            for name, array in whole.arrays.items()
        }
        fields = dict(whole) | {"shape": tuple(shape), "arrays": arrays, "parts": None}
        return cls.model_construct(None, **fields, whole=whole, cut=cut, index=split.index)


def parts_of(split: Split) -> Parts:
    """The manifest's form."""
    assert split.dim is not None
    return Parts(split.dim, split.sizes)


def is_split(record: Record, array: str) -> bool:
    """Whether the array has an element for each of the parameter's."""
    return array != "shared" and record.arrays[array].numel == record.arrays["value"].numel


def rows(shape: tuple[int, ...], parts: Parts) -> int:
    """How many rows the matrix has."""
    return math.prod(shape[: parts.dim])


def bands(shape: tuple[int, ...], parts: Parts, numel: int) -> list[range]:
    """The columns of each part. `numel` counts a complex number twice."""
    width = numel // max(1, rows(shape, parts) * shape[parts.dim])
    return [range(a * width, b * width) for a, b in pairwise(accumulate(parts.sizes, initial=0))]


def in_runs(read: Read, start: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
    """A range in short runs, each with its position in the range."""
    for first in range(start, stop, _RUN):
        yield first - start, read(first, min(first + _RUN, stop))


def joined(stored: Read, record: Record) -> Read:
    """Reads the record in the row-major order of the whole tensor."""
    shape, parts = record.shape or (), record.parts
    if parts is None or (height := rows(shape, parts)) == 1:
        return stored
    saved = [band for band in bands(shape, parts, record.arrays["value"].numel) if band]

    def band_of(band: range, top: int, bottom: int) -> torch.Tensor:
        start = band.start * height
        return stored(start + top * len(band), start + bottom * len(band)).view(-1, len(band))

    return _by_rows(
        saved[-1].stop, lambda top, bottom: torch.cat([band_of(b, top, bottom) for b in saved], 1)
    )


def cut_out(stored: Read, part: PartOf) -> Read:
    """Reads one rank's part, and nothing else if it was saved as one."""
    whole, shape = part.whole, part.whole.shape or ()
    height, wanted = rows(shape, part.cut), bands(shape, part.cut, whole.arrays["value"].numel)
    band, width = wanted[part.index], wanted[-1].stop
    read = stored if whole.parts == part.cut else joined(stored, whole)
    if whole.parts == part.cut or height == 1:
        return lambda start, stop: read(band.start * height + start, band.start * height + stop)

    def own_columns(top: int, bottom: int) -> torch.Tensor:
        return read(top * width, bottom * width).view(-1, width)[:, band.start : band.stop]

    return _by_rows(len(band), own_columns)


def _by_rows(width: int, read_rows: Read) -> Read:
    def read(start: int, stop: int) -> torch.Tensor:
        top = start // width
        return read_rows(top, -(-stop // width)).flatten()[start - top * width : stop - top * width]

    return read
