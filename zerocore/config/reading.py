"""From a dict, a file, JSON text or base64 to a plain dict. No key is interpreted here."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson

from zerocore.config.root import Config
from zerocore.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | Config

MAX_BYTES = 1_000_000
MAX_DEPTH = 64

_ACCELERATE_KEY = re.compile(
    r"""^["']?(compute_environment|deepspeed_config|distributed_type)["']?:|"compute_environment":""",
    re.MULTILINE,
)
_YAML_SECTION = re.compile(r"^\w+:[ \t]*(#.*)?\r?\n[ \t]+\w+:", re.MULTILINE)


class _Pairs(tuple[tuple[str, Any], ...]):
    """An object as it was written, before duplicate keys can collapse."""


def read_config(source: ConfigSource) -> dict[str, Any]:
    """The config as a new plain dict, with its keys and values as the user wrote them."""
    if isinstance(source, Config):
        return source.model_dump(mode="json", exclude_none=True)
    if isinstance(source, Mapping):
        return _copy(source, "The config")
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"The config is of type {type(source).__name__}. Pass a dict or a JSON file's path."
        )
    if isinstance(source, str) and not os.path.exists(source):
        inline = _inline_config(source)
        if inline is not None:
            return _parse(inline, "The config text")
    return _parse(_read_file(os.fspath(source)), os.fspath(source))


def _inline_config(source: str) -> bytes | None:
    """The config that the string itself holds, or None if it can only be a path."""
    if source.lstrip().startswith("{") or "\n" in source.strip():
        return source.encode()
    with contextlib.suppress(ValueError):
        decoded = base64.urlsafe_b64decode(source)
        if decoded.lstrip().startswith(b"{"):
            return decoded
    return None


def _read_file(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config file {path[:300]!r}: {error.strerror}. "
            f"Relative paths start at {os.getcwd()}."
        ) from None


def _parse(data: bytes, origin: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{origin} is over 1 MB, too large for a config. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{origin} is not Unicode text ({error}). Save it as UTF-8.") from None
    _refuse_other_formats(text, origin)
    try:
        parsed = _parse_text(text)
    except hjson.HjsonDecodeError as error:
        problem = error.msg.replace(" %r", "").removesuffix(" at")
        raise ConfigError(
            f"{origin}, line {error.lineno}, column {error.colno}: syntax error. {problem}."
        ) from None
    except RecursionError:
        raise _too_deep(origin) from None
    except (IndexError, OverflowError, ValueError) as error:
        # hjson gives no position for an unclosed comment or a number out of range.
        raise ConfigError(f"{origin}: syntax error. {error}.") from None
    if not isinstance(parsed, _Pairs):
        raise ConfigError(f'{origin} holds no object. A config looks like {{"key": value, ...}}.')
    return _copy(parsed, origin)


def _refuse_other_formats(text: str, origin: str) -> None:
    """Hjson takes much of YAML, but flattens its sections."""
    if _ACCELERATE_KEY.search(text):
        raise ConfigError(
            f"{origin} is a config of accelerate's, for `accelerate launch --config_file`. Pass a "
            "DeepSpeed JSON config, such as the one that its deepspeed_config_file names."
        )
    if text.lstrip().startswith("```"):
        raise ConfigError(f"{origin} begins with a Markdown fence. Delete the lines with ```.")
    if "{" not in text and _YAML_SECTION.search(text):
        raise ConfigError(f"{origin} is YAML. Write the config as JSON.")


def _parse_text(text: str) -> Any:
    # Hjson is not quite a superset: it takes the Infinity that json.dump writes for a string.
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=_Pairs)
    return hjson.loads(text, object_pairs_hook=_Pairs)


def _copy(value: Any, origin: str, path: tuple[Any, ...] = ()) -> Any:
    """Copy into plain dicts and lists, refusing duplicate keys and deep nesting."""
    if not isinstance(value, Mapping | list | tuple):
        return value
    if len(path) >= MAX_DEPTH:
        raise _too_deep(origin)
    if not isinstance(value, Mapping | _Pairs):
        return [_copy(item, origin, (*path, index)) for index, item in enumerate(value)]
    copy = {}
    for key, item in value.items() if isinstance(value, Mapping) else value:
        if key in copy:
            dotted = ".".join(map(str, (*path, key)))
            raise ConfigError(f"{origin} has the duplicate key {dotted}. Keep only one.")
        copy[key] = _copy(item, origin, (*path, key))
    return copy


def _too_deep(origin: str) -> ConfigError:
    return ConfigError(f"{origin} is nested over {MAX_DEPTH} levels deep, too deep for a config.")
