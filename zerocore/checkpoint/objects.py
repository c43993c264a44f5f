"""Python objects as bytes: JSON where that loses nothing, and otherwise torch's pickle."""

import io
import json
import pickle
from contextlib import suppress
from typing import Any

import torch

from zerocore.checkpoint.plain_data import PICKLE_MODULE, PLAIN_DATA
from zerocore.errors import CheckpointError

ENCODINGS = ("json", "torch")
_MAX_JSON_DEPTH = 64  # A value that holds itself is deeper than any limit.


def encode(value: Any, name: str) -> tuple[str, torch.Tensor]:
    """The encoding that suits `value`, and its bytes."""
    encoding, buffer = "json" if _is_json(value) else "torch", io.BytesIO()
    try:
        if encoding == "json":
            buffer.write(json.dumps(value).encode())
        else:
            torch.save(value, buffer, PICKLE_MODULE)
    except (pickle.PicklingError, AttributeError, RecursionError, TypeError) as error:
        raise CheckpointError(f"{name} cannot be saved: {error}. Leave that part out.") from error
    return encoding, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def decode(encoding: str, data: memoryview, name: str, device: torch.device, trust: bool) -> Any:
    """The object. Tensors that were on an accelerator go to `device`."""
    try:
        if encoding == "json":
            return json.loads(bytes(data))
        with allowing(PLAIN_DATA):
            return torch.load(io.BytesIO(data), _Locations(device), weights_only=not trust)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{name} holds {_untrusted_names(data)}, which only running pickled code can rebuild. "
            "If you trust whoever wrote the checkpoint, pass trust_pickles=True to "
            "load_checkpoint, or allow those classes with torch.serialization.add_safe_globals."
        ) from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(f"{name} is damaged: {error}. Load another tag.") from error


def _untrusted_names(data: memoryview) -> str:
    with allowing(PLAIN_DATA), suppress(pickle.UnpicklingError, ValueError):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)):
            return ", ".join(sorted(names))
    return "objects"


class _Locations(dict[str, str]):
    """A `map_location` for every accelerator. torch takes no function for tensor subclasses."""

    def __init__(self, device: torch.device) -> None:
        self._device = str(device)

    def get(self, location: Any, default: Any = None) -> Any:
        return "cpu" if str(location) == "cpu" else self._device


def allowing(names: list[Any]) -> torch.serialization.safe_globals:
    """A block in which `weights_only` allows these too. The script's own list outlasts it."""
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([name for name in names if name not in allowed])


def _is_json(value: Any, levels: int = _MAX_JSON_DEPTH) -> bool:
    """Whether JSON gives the value back with the same types."""
    if levels and type(value) is dict:
        return all(type(key) is str and _is_json(item, levels - 1) for key, item in value.items())
    if levels and type(value) is list:
        return all(_is_json(item, levels - 1) for item in value)
    return value is None or type(value) in (bool, int, float, str)
