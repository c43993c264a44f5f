"""The manifest: what a checkpoint holds, and where each range of elements is.

docs/checkpoints.md specifies it. Whatever an older release cannot read needs a new VERSION.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from zerocore.errors import CheckpointError

VERSION = 1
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
    model_parallel_size: PositiveInt
    files: dict[_FileName, DataFile]
    records: list[Record]

    @model_validator(mode="after")
    def _check_references(self) -> "Manifest":
        for record in self.records:
            if "value" not in record.arrays:
                raise ValueError(f"{record.name} has no value")
            named = {chunk.file for array in record.arrays.values() for chunk in array.chunks}
            if unknown := named - self.files.keys():
                raise ValueError(f"{record.name} is in {min(unknown)}, which is not a listed file")
        return self

    def encode(self) -> bytes:
        """The file's bytes."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        return _canonical({"version": VERSION, "checksum": _checksum_of(content), **content})


def read_manifest(path: Path) -> Manifest:
    """Read and check a manifest."""
    try:
        content = dict(json.loads(path.read_bytes()))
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
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"it lacks {error}" if type(error) is KeyError else error) from error


def checksum(data: Any) -> str:
    """The checksum of any buffer."""
    return xxhash.xxh3_64_hexdigest(data)


def damaged(path: Path, reason: object) -> CheckpointError:
    """The error for a file that is not what was written."""
    return CheckpointError(f"{path} is damaged: {reason}. Restore it, or load another tag.")


def _checksum_of(content: dict[str, Any]) -> str:
    return checksum(_canonical(content))


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()
