"""Reading any range of a checkpoint. No byte is handed out before its checksum has matched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch

from zerocore.checkpoint import files, objects, parts
from zerocore.checkpoint.files import checksum
from zerocore.checkpoint.folder import deepspeed_files
from zerocore.checkpoint.manifest import MANIFEST, Chunk, Record, damaged, read_manifest
from zerocore.checkpoint.tensors import DTYPES, as_bytes
from zerocore.errors import CheckpointError

_HOST = torch.device("cpu")
_ALL = slice(None)
_MOST_OPEN_FILES = 8


class Reader:
    """One generation of a tag: the published one, unless `generation` names another."""

    def __init__(
        self,
        folder: Path,
        generation: str | None = None,
        device: torch.device = _HOST,
        trust_pickles: bool = False,
    ) -> None:
        self.path = folder / MANIFEST
        if not files.exists(self.path) and deepspeed_files(folder):
            raise CheckpointError(
                f"{folder} was written by DeepSpeed. Convert it once, in place or to another "
                f"folder: zerocore convert {folder} {folder.parent}"
            )
        if generation is not None and (folder / generation / MANIFEST).exists():
            self.manifest = read_manifest(folder / generation / MANIFEST)
        else:
            self.manifest = read_manifest(self.path)
        if generation not in (None, self.manifest.generation):
            raise CheckpointError(
                f"{self.path} is of another save than the first rank's. Give all ranks the "
                "same checkpoint."
            )
        self._data = folder / self.manifest.generation
        self._device = device
        self._trust_pickles = trust_pickles
        self._present: dict[str, bool] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8, device=_HOST)
        self._open_files: dict[str, BufferedReader] = {}
        self._most_open_files = 0

    @contextmanager
    def keeping_files_open(self) -> Iterator[None]:
        """For a block that reads many chunks. On a network, each opening is a request."""
        self._most_open_files = _MOST_OPEN_FILES
        try:
            yield
        finally:
            self._most_open_files = 0
            self._close_spare_files()

    def dtype(self, record: Record, array: str = "value") -> torch.dtype:
        """The dtype in which an array is stored."""
        name = record.arrays[array].dtype
        return torch.uint8 if name in objects.ENCODINGS else DTYPES[name]

    def runs(
        self, record: Record, array: str = "value", elements: slice = _ALL
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """A range of an array in short runs, each with its position in the range.

        A run is valid only until the next is read.
        """
        first = elements.start or 0
        last = record.arrays[array].numel if elements.stop is None else elements.stop
        whole = record.whole if isinstance(record, parts.PartOf) else record
        if (whole is record and record.parts is None) or not parts.is_split(whole, array):
            return self._stored_runs(whole, array, first, last)
        stored = partial(self._read_stored, whole, array)
        is_part = isinstance(record, parts.PartOf)
        read = parts.cut_out(stored, record) if is_part else parts.joined(stored, record)  # type: ignore[arg-type]
        return parts.in_runs(read, first, last)

    def _read_stored(self, record: Record, array: str, first: int, last: int) -> torch.Tensor:
        flat = torch.empty(last - first, dtype=self.dtype(record, array), device=_HOST)
        for name in ("value", array) if array == "master" else (array,):
            for start, values in self._stored_runs(record, name, first, last):
                flat[start : start + len(values)] = values
        return flat

    def _stored_runs(
        self, record: Record, array: str, first: int, last: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        stored = record.arrays[array]
        for chunk, start, stop in stored.cover(first, last, self._is_present):
            if chunk is not None:
                values = self._read_chunk(chunk, record, array)
                yield start - first, values[start - chunk.start : stop - chunk.start]
            elif holders := [c.file for c, _, _ in stored.cover(start, stop) if c is not None]:
                raise CheckpointError(
                    f"{self._data / holders[0]} is missing. It has elements {start} to {stop} of "
                    f"{record.name} ({array}). If ranks saved to different disks or folders, "
                    "copy all of those into one."
                )
            elif array != "master":  # Which is there only where it differs from the value.
                raise damaged(self.path, f"it lacks elements {start} to {stop} of {record.name}")

    def verify(self, record: Record, array: str, elements: slice) -> None:
        """Raise what reading the range would."""
        for _ in self.runs(record, array, elements):
            pass

    def read_into(self, flat: torch.Tensor, record: Record, array: str, elements: slice) -> None:
        """Copy a range to a tensor of its length, of any dtype and on any device."""
        for start, values in self.runs(record, array, elements):
            flat[start : start + len(values)] = values

    def read(self, record: Record, array: str = "value", elements: slice = _ALL) -> torch.Tensor:
        """A range of an array, on the host."""
        length = len(range(record.arrays[array].numel)[elements])
        flat = torch.empty(length, dtype=self.dtype(record, array), device=_HOST)
        self.read_into(flat, record, array, elements)
        return flat

    def read_object(self, record: Record, array: str = "value") -> Any:
        """The Python object that an array encodes."""
        encoding, data = record.arrays[array].dtype, as_bytes(self.read(record, array))
        name = f"{record.name} in {self.path.parent}"
        return objects.decode(encoding, data, name, self._device, self._trust_pickles)

    def read_value(self, record: Record) -> Any:
        """A record's whole value: a tensor in its shape, or an object."""
        if record.shape is None:
            return self.read_object(record)
        flat = self.read(record)
        if DTYPES[str(record.dtype)].is_complex:
            return torch.view_as_complex(flat.view(*record.shape, 2))
        return flat.view(record.shape)

    def _is_present(self, chunk: Chunk) -> bool:
        if chunk.file not in self._present:
            path = self._data / chunk.file
            if path.exists():
                self._check_file(path)
            self._present[chunk.file] = path.exists()
        return self._present[chunk.file]

    def _check_file(self, path: Path) -> None:
        expected = self.manifest.files[path.name]
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != expected.size:
                raise damaged(path, f"it has {size} bytes, but was written with {expected.size}")
            if checksum(file.read(expected.header_size)) != expected.header_checksum:
                raise damaged(path, "the checksum of its header does not match")

    def _read_chunk(self, chunk: Chunk, record: Record, array: str) -> torch.Tensor:
        dtype = self.dtype(record, array)
        size = (chunk.stop - chunk.start) * dtype.itemsize
        if len(self._buffer) < size:
            self._buffer = torch.empty(size, dtype=torch.uint8, device=_HOST)
        values = self._buffer[:size].view(dtype)
        data = as_bytes(values)
        if self._read_at(chunk, data) != size or checksum(data) != chunk.checksum:
            reason = f"the checksum of {record.name} ({array}) does not match"
            raise damaged(self._data / chunk.file, reason)
        return values

    def _read_at(self, chunk: Chunk, data: memoryview) -> int:
        file = self._open_files.pop(chunk.file, None) or (self._data / chunk.file).open("rb")
        self._open_files[chunk.file] = file  # The last in the dict is the last to be closed.
        try:
            file.seek(chunk.offset)
            return file.readinto(data)
        finally:
            self._close_spare_files()

    def _close_spare_files(self) -> None:
        while len(self._open_files) > self._most_open_files:
            self._open_files.pop(next(iter(self._open_files))).close()
