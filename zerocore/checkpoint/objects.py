"""Python objects as bytes: JSON where that loses nothing, and otherwise torch's pickle."""

import argparse
import io
import json
import pickle
from typing import Any

import numpy as np
import torch

from zerocore.errors import CheckpointError

ENCODINGS = ("json", "torch")

# What schedulers and scripts often hold, and `weights_only` does not know to be plain data.
_NUMBER_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_NUMPY_BUILDERS: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in _NUMBER_CODES},
    *(
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")
        for builder in _NUMPY_BUILDERS
        for core in ("core", "_core")  # numpy 1 and 2.
    ),
]


def encode(value: Any, name: str) -> tuple[str, torch.Tensor]:
    """The encoding that suits `value`, and its bytes."""
    encoding, buffer = "json" if _is_json(value) else "torch", io.BytesIO()
    try:
        if encoding == "json":
            buffer.write(json.dumps(value).encode())
        else:
            torch.save(value, buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CheckpointError(f"{name} cannot be saved: {error}. Leave that part out.") from error
    return encoding, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def decode(encoding: str, data: memoryview, name: str, device: torch.device, trust: bool) -> Any:
    """The object. Tensors that were on an accelerator go to `device`."""
    if encoding == "json":
        return json.loads(bytes(data))
    with allowing(PLAIN_DATA):
        try:
            return torch.load(io.BytesIO(data), _Locations(device), weights_only=not trust)
        except pickle.UnpicklingError as error:
            needed = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
            raise CheckpointError(
                f"{name} holds {', '.join(sorted(needed)) or 'objects'}, which only running "
                "pickled code can rebuild. If you trust whoever wrote the checkpoint, pass "
                "trust_pickles=True to load_checkpoint."
            ) from error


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


def _is_json(value: Any) -> bool:
    """Whether JSON gives the value back with the same types."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (bool, int, float, str)
