"""Writing one rank's slices to data files, and joining all ranks' accounts of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from zerocore.checkpoint import objects
from zerocore.checkpoint.files import checksum, durable_file
from zerocore.checkpoint.manifest import Array, Chunk, DataFile, Record
from zerocore.checkpoint.tensors import CODES, as_bytes, dtype_name, safetensors_header
from zerocore.errors import CheckpointError
from zerocore.zero.disk.view import DiskView
from zerocore.zero.quantized_view import QuantizedView

# A chunk is what a rank copies to the host at once, and the least that a reader can verify.
CHUNK_BYTES = 16 * 2**20
# A file's header comes first, so the slices of one file are all alive at once.
FILE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Slice:
    """Some elements of one array of a record."""

    record: Record
    array: str
    dtype: str  # As `Array.dtype`.
    numel: int  # Of the whole array.
    start: int
    values: torch.Tensor

    @classmethod
    def of(cls, record: Record, array: str, numel: int, start: int, flat: torch.Tensor) -> "Slice":
        """The elements `flat`, which begin at `start`."""
        if flat.dtype not in CODES:
            raise CheckpointError(
                f"{record.name} is {flat.dtype}, which a checkpoint cannot hold. If it is frozen, "
                "pass exclude_frozen_parameters=True."
            )
        return cls(record, array, dtype_name(flat.dtype), numel, start, flat.detach())

    @classmethod
    def of_object(cls, record: Record, array: str, value: Any) -> "Slice":
        """All bytes of a Python object."""
        encoding, data = objects.encode(value, record.name)
        return cls(record, array, encoding, len(data), 0, data)

    def cut(self, start: int, stop: int) -> "Slice":
        """A part of this slice, counted from its own first element."""
        return replace(self, start=self.start + start, values=self.values[start:stop])

    def copied(self) -> "Slice":
        """The same elements in a place of their own: on the host, or on the disk if they are."""
        stored = self.values.stored.codes if isinstance(self.values, QuantizedView) else self.values
        if isinstance(stored, DiskView):
            copy = DiskView.empty(len(self.values), self.values.dtype, stored.extent.file.folder)
            length = CHUNK_BYTES // copy.itemsize
            for start in range(0, len(copy), length):
                copy[start : start + length] = self.values[start : start + length]
            return replace(self, values=copy)
        return replace(self, values=self.values.to("cpu", copy=True))


_CONTENTS = TypeAdapter(tuple[dict[str, DataFile], list[Record]])


@dataclass
class Contents:
    """What some ranks have written."""

    files: dict[str, DataFile] = field(default_factory=dict)
    records: dict[Any, Record] = field(default_factory=dict)

    def encode(self) -> str:
        """As JSON, for the keepers."""
        return _CONTENTS.dump_json((self.files, list(self.records.values()))).decode()

    @classmethod
    def decode(cls, text: str) -> "Contents":
        """Undo `encode`."""
        files, records = _CONTENTS.validate_json(text)
        return cls(files, {record.key: record for record in records})

    def array_of(self, record: Record, name: str, dtype: str, numel: int) -> Array:
        """The account of an array, which begins without chunks."""
        if record.key not in self.records:
            self.records[record.key] = record.model_copy(update={"arrays": {}})
        arrays = self.records[record.key].arrays
        array = arrays[name] = arrays.get(name) or Array(dtype=dtype, numel=numel, chunks=[])
        if (array.dtype, array.numel) != (dtype, numel):
            raise CheckpointError(f"Ranks disagree on the type or size of {record.name} ({name}).")
        return array


def write_slices(generation: Path, rank: int, slices: Iterable[Slice]) -> Contents:
    """Write and sync this rank's files."""
    generation.mkdir(parents=True, exist_ok=True)  # NFS may not show the keeper's folder yet.
    contents = Contents()
    for index, batch in enumerate(_batches(slices)):
        _write_file(generation / f"rank{rank:05}-{index:03}.safetensors", batch, contents)
        batch.clear()
    return contents


def join(parts: Iterable[Contents]) -> Contents:
    """All ranks' contents as one. Raises if an element was left out."""
    whole = Contents()
    for part in parts:
        whole.files.update(part.files)
        for record in part.records.values():
            for name, array in record.arrays.items():
                whole.array_of(record, name, array.dtype, array.numel).chunks += array.chunks
    for record in whole.records.values():
        for name, array in record.arrays.items():
            array.chunks.sort()
            gaps = [run for chunk, *run in array.cover(0, array.numel) if chunk is None]
            if gaps and name != "master":
                raise CheckpointError(
                    f"No rank has elements {gaps[0][0]} to {gaps[0][1]} of {record.name} ({name}). "
                    "All ranks must keep the same kinds of optimizer state for a parameter."
                )
    return whole


def _batches(slices: Iterable[Slice]) -> Iterator[list[Slice]]:
    """The slices cut into chunks, and the chunks dealt into files."""
    batch: list[Slice] = []
    size = 0
    for whole in slices:
        length = CHUNK_BYTES // whole.values.itemsize
        # An array of no elements still has to appear in the manifest.
        for start in range(0, len(whole.values) if whole.numel else 1, length):
            batch.append(whole.cut(start, start + length))
            size += batch[-1].values.nbytes
            if size >= FILE_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _write_file(path: Path, chunks: list[Slice], contents: Contents) -> None:
    chunks = sorted(chunks, key=lambda chunk: -chunk.values.itemsize)  # Which aligns them all.
    tensors = {
        f"{chunk.record.kind}/{chunk.record.name}/{chunk.array}/{chunk.start}": chunk.values
        for chunk in chunks
    }
    header = safetensors_header({name: (t.dtype, t.shape) for name, t in tensors.items()}, {})
    with durable_file(path) as file:
        offset = file.write(header)
        for chunk in chunks:
            data, stop = as_bytes(chunk.values), chunk.start + len(chunk.values)
            array = contents.array_of(chunk.record, chunk.array, chunk.dtype, chunk.numel)
            array.chunks.append(Chunk(chunk.start, stop, path.name, offset, checksum(data)))
            offset += file.write(data)
    contents.files[path.name] = DataFile(
        size=offset, header_size=len(header), header_checksum=checksum(header)
    )
