"""The values that ranks exchange, as JSON. Unlike a pickle, it cannot run a peer's code."""

import json
from typing import Any

_CONTAINERS = {kind.__name__: kind for kind in (tuple, set, frozenset, dict)}


def encode(value: Any) -> bytes:
    """Takes None, numbers and strings, and tuples, lists, sets and dicts of those."""
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(data: bytes) -> Any:
    """A value equal to the one that `encode` was given."""
    return _DECODER.decode(data.decode())


def _tagged(value: Any) -> Any:
    """Each JSON object is a tag, with the items of a container that JSON lacks."""
    if isinstance(value, list):
        return list(map(_tagged, value))
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            items = map(list, value.items()) if isinstance(value, dict) else value
            return {name: list(map(_tagged, items))}
    # Python refuses to read a very long decimal, and a set of bits can be one.
    return {"int": hex(value)} if isinstance(value, int) and value.bit_length() > 64 else value


def _untagged(tag: dict[str, Any]) -> Any:
    ((name, content),) = tag.items()
    return int(content, 16) if name == "int" else _CONTAINERS[name](content)


_DECODER = json.JSONDecoder(object_hook=_untagged)
