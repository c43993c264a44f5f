"""Reading a file that another program wrote with `torch.save`, without running its code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from zerocore.checkpoint import files, objects
from zerocore.checkpoint.plain_data import PLAIN_DATA
from zerocore.errors import CheckpointError


class _Inert:
    """Stands in for a class or function that a pickle names. It only holds attributes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __reduce__(self) -> Any:
        raise pickle.PicklingError(type(self).__name__)


def load(path: Path) -> dict[str, Any]:
    """The file's content, with its tensors mapped into memory."""
    try:
        _check_archive(path)
        with objects.allowing(PLAIN_DATA):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with objects.allowing([(type(name, (_Inert,), {}), name) for name in names]):
                return torch.load(path, "cpu", weights_only=True, mmap=True)
    except CheckpointError:
        raise
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing. Put all ranks' files in one folder.") from error
    except PermissionError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:  # A damaged pickle may raise anything.
        raise CheckpointError(
            f"{path} is damaged, or holds objects that cannot be read without running their code. "
            "Use another tag, or save it again with a plain client_state."
        ) from error


def _check_archive(path: Path) -> None:
    """torch compares no checksum, and would map compressed bytes as if they were a tensor's."""
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise CheckpointError(f"{path} has been compressed. Use the file as it was saved.")
        size = sum(entry.file_size for entry in entries if "/data/" not in entry.filename)
        if size > files.MAX_BYTES:
            raise CheckpointError(
                f"{path} has {size:,} bytes beside its tensors, and the limit is "
                f"{files.MAX_BYTES:,}. Save it again with a smaller client_state."
            )
        if any(entry.CRC for entry in entries) and archive.testzip():  # torch may leave them out.
            raise zipfile.BadZipFile("a checksum does not match")
