"""The manifest: what a checkpoint holds, and where each range of elements is.

docs/checkpoints.md specifies it. Whatever an older release cannot read needs a new VERSION.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from zerocore.checkpoint import files
from zerocore.checkpoint.objects import ENCODINGS
from zerocore.checkpoint.tensors import DTYPES
from zerocore.errors import CheckpointError

VERSION = 2
MAX_DEPTH = 200  # The JSON parser's own limit. A manifest has 7 levels.
MANIFEST = "manifest.json"
GENERATION = re.compile(r"^generation-(\d+)-[0-9a-f]{8}$")

Kind = Literal["parameter", "buffer", "held_gradient", "object"]
# These patterns are what keeps a manifest from pointing outside its folder.
_Generation = Annotated[str, StringConstraints(pattern=GENERATION.pattern)]
_FileName = Annotated[str, StringConstraints(pattern=r"^rank\d+-\d+\.safetensors$")]


class Chunk(NamedTuple):
    """The elements `start` to `stop` of an array."""

    start: NonNegativeInt
    stop: NonNegativeInt
    file: str
    offset: NonNegativeInt
    checksum: str


class Parts(NamedTuple):
    """How tensor parallelism has cut a parameter. Its arrays have the parts end to end."""

    dim: NonNegativeInt
    sizes: tuple[NonNegativeInt, ...]


class Array(BaseModel):
    """A flat run of elements. Its chunks are in order, and overlap only where they are copies."""

    dtype: str  # A torch dtype, or the encoding of an object whose bytes these are.
    numel: NonNegativeInt
    chunks: list[Chunk] = []

    def cover(
        self, start: int, stop: int, usable: Callable[[Chunk], bool] = lambda _: True
    ) -> Iterator[tuple[Chunk | None, int, int]]:
        """Cut a range into runs, each with the chunk that has it, or None."""
        for chunk in self.chunks:
            if max(start, chunk.start) < min(stop, chunk.stop) and usable(chunk):
                if start < chunk.start:
                    yield None, start, chunk.start
                yield chunk, max(start, chunk.start), min(stop, chunk.stop)
                start = chunk.stop
        if start < stop:
            yield None, start, stop


class Record(BaseModel):
    """One copy of a parameter, a buffer or an object."""

    kind: Kind
    name: str
    aliases: tuple[str, ...] = ()
    part: NonNegativeInt = 0  # The model-parallel rank.
    owners: tuple[int, ...] | None = None  # The data-parallel ranks with this copy; None: all.
    shape: tuple[NonNegativeInt, ...] | None = None  # None: the value is an encoded object.
    dtype: str | None = None  # The model's. A master copy may be more precise.
    group: int | None = None  # The optimizer's parameter group; None if it is not trained.
    in_model: bool = True  # False for a parameter that only the optimizer has.
    parts: Parts | None = None
    arrays: dict[str, Array] = {}

    @property
    def key(self) -> tuple[Any, ...]:
        """What tells it from all other records."""
        return self.kind, self.name, self.part, self.owners

    @property
    def has_state(self) -> bool:
        """Whether it has more than the model's value: optimizer state, or wider master weights."""
        is_wider = (
            self.dtype in ("float16", "bfloat16") and self.arrays["value"].dtype != self.dtype
        )
        return len(self.arrays) > 1 or is_wider


class DataFile(BaseModel):
    """A safetensors file. Its header and its chunks, each with a checksum, make up all of it."""

    size: NonNegativeInt
    header_size: NonNegativeInt
    header_checksum: str


class Manifest(BaseModel):
    """The content of manifest.json."""

    generation: _Generation
    data_parallel_size: PositiveInt
    model_parallel_size: PositiveInt  # Of parts that only the model's code can join.
    tensor_parallel_size: PositiveInt = 1
    files: dict[_FileName, DataFile]
    records: list[Record]

    @model_validator(mode="after")
    def _check_consistency(self) -> "Manifest":
        """A checksum shows damage, but not the mistakes of a tool that has edited the file."""
        if any(file.header_size > file.size for file in self.files.values()):
            raise ValueError("a header is larger than its file")
        if not any((record.kind, record.name) == ("object", "progress") for record in self.records):
            raise ValueError("it lacks the progress")
        for record in self.records:
            _check_shape(record)
            for name, array in record.arrays.items():
                self._check_chunks(array, f"{record.name} ({name})", may_have_gaps=name == "master")
        return self

    def _check_chunks(self, array: Array, name: str, may_have_gaps: bool) -> None:
        if array.dtype not in DTYPES and array.dtype not in ENCODINGS:
            raise ValueError(f"{name} has the unknown dtype {array.dtype!r}")
        itemsize = DTYPES[array.dtype].itemsize if array.dtype in DTYPES else 1
        for start, stop, file, offset, _ in array.chunks:
            if file not in self.files:
                raise ValueError(f"{name} is in {file}, which is not a listed file")
            end = offset + (stop - start) * itemsize
            if start > stop or stop > max(start, array.numel) or end > self.files[file].size:
                raise ValueError(f"a chunk of {name} lies outside the array or outside {file}")
        if not may_have_gaps and not all(chunk for chunk, _, _ in array.cover(0, array.numel)):
            raise ValueError(f"the chunks of {name} leave elements out")

    def encode(self) -> bytes:
        """The file's bytes."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        version = VERSION if self.tensor_parallel_size > 1 else 1  # The lowest that can hold it.
        data = _canonical({"version": version, "checksum": _checksum_of(content), **content})
        if len(data) > files.MAX_BYTES:
            raise CheckpointError(
                f"The manifest would have {len(data):,} bytes, and a load takes up to "
                f"{files.MAX_BYTES:,}. Save fewer buffers that differ between ranks."
            )
        return data


def read_manifest(path: Path) -> Manifest:
    """Read and check a manifest."""
    try:
        if (data := files.read(path)) is None:
            raise CheckpointError(f"{path} is missing.")
        content = dict(from_json(data.decode("utf-8-sig")))
        version = content.pop("version")
        if version > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this release reads up to version "
                f"{VERSION}. Upgrade zerocore."
            )
        if version < 1 or content.pop("checksum") != _checksum_of(content):
            raise ValueError("its checksum does not match")
        return Manifest.model_validate(content)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    except MemoryError:
        raise CheckpointError(f"{path} does not fit in memory. Is it the right file?") from None
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, _reason(error)) from error


def damaged(path: Path, reason: object) -> CheckpointError:
    """The error for a file that is not what was written."""
    return CheckpointError(f"{path} is damaged: {reason}. Restore it, or load another tag.")


def _check_shape(record: Record) -> None:
    if (value := record.arrays.get("value")) is None:
        raise ValueError(f"{record.name} has no value")
    if record.shape is None:
        if value.dtype not in ENCODINGS:
            raise ValueError(f"{record.name} has no shape")
    elif record.dtype not in (*DTYPES, "complex32") or value.dtype not in DTYPES:
        raise ValueError(f"{record.name} has a shape, but no tensor's dtype")
    elif value.numel != math.prod(record.shape) * (2 if "complex" in str(record.dtype) else 1):
        raise ValueError(f"{record.name} has {value.numel} elements, which its shape does not")
    if (parts := record.parts) and (record.shape or ())[parts.dim :][:1] != (sum(parts.sizes),):
        raise ValueError(f"the parts of {record.name} do not make up its shape")


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": Value error, ")
    if "recursion limit" in str(error):
        return f"it is nested over {MAX_DEPTH} levels deep, which is the limit"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _checksum_of(content: dict[str, Any]) -> str:
    return files.checksum(_canonical(content))


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
