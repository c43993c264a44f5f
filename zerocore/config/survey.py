"""Walks a raw config beside the models, to say what each key will do and to tidy it for them."""

import difflib
import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zerocore.config.builders import BuilderConfig
from zerocore.config.keys import Section, Support
from zerocore.config.root import Config
from zerocore.config.values import is_auto, show, unquote
from zerocore.errors import ConfigError

Path = tuple[str, ...]

MAX_KEYS = 1000  # Each unknown one costs a search for the key that was meant.

# JSON has no comments, so people write them as keys.
_COMMENT_PREFIXES = ("_", "#", "//", "$", "comment")
_SECTIONS_OR_FLAGS = {("compile",), ("comms_logger",), ("flops_profiler",)}


class Outcome(enum.Enum):
    WORKS = "works"
    AUTO = "auto"
    HINT = "hint"
    OFF = "off"
    NO_EFFECT = "no effect"
    UNKNOWN = "unknown"
    REFUSED = "refused"
    INVALID = "invalid"


@dataclass(frozen=True)
class Finding:
    """What becomes of one key, under the path and with the value that the user wrote."""

    path: str
    value: Any
    outcome: Outcome
    text: str

    def __str__(self) -> str:
        value = "" if self.value is None else f" = {show(self.value)}"
        return f"{self.path}{value}: {self.text}"


class Survey:
    """`cleaned` has only known keys, by their fields' names; `findings` are by those paths too."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.findings: dict[Path, Finding] = {}
        self.cleaned = self._walk(Config, raw, (), "")

    def judge(self, path: Path, outcome: Outcome, text: str, value: Any = None) -> None:
        """Replace what was found at `path`, keeping the user's spelling of key and value."""
        found = self.findings.get(path) or Finding(".".join(path), value, outcome, text)
        self.findings[path] = Finding(found.path, found.value, outcome, text)

    def _walk(
        self, model: type[Section], given: dict[Any, Any], path: Path, prefix: str
    ) -> dict[str, Any]:
        if len(given) > MAX_KEYS:
            raise ConfigError(
                f"{prefix[:-1] or 'The config'} has {len(given):,} keys, and the limit is "
                f"{MAX_KEYS:,} in one section. Is it the right file?"
            )
        spellings = model.spellings()
        cleaned: dict[str, Any] = {}
        spelt_as: dict[str, str] = {}
        for spelling, value in _nest_dotted_keys(model, given).items():
            written = f"{prefix}{spelling}"
            name = spellings.get(spelling)
            if name is None:
                self._note_unknown(model, (*path, str(spelling)), written, value)
                continue
            value = self._visit(model, given, (*path, name), written, value)
            if value is None:
                continue
            earlier = cleaned.get(name, value)
            if isinstance(earlier, dict) and isinstance(value, dict):
                # Trainer writes "bf16" beside a "bfloat16" that the file leaves at "auto".
                earlier, value = value | earlier, earlier | value
            if name in cleaned and unquote(earlier) != unquote(value):
                text = f"It contradicts {spelt_as[name]}, which is the same key. Keep only one."
                self.findings[(*path, name)] = Finding(written, value, Outcome.INVALID, text)
            cleaned[name], spelt_as[name] = value, written
        return cleaned

    def _visit(
        self, model: type[Section], siblings: dict[Any, Any], path: Path, written: str, value: Any
    ) -> Any:
        """Record what a known key does, and return its tidied value: None for the default."""
        name = path[-1]
        if value is None or is_auto(value):
            outcome, text = Outcome.AUTO, _describe_default(model, name)
            self.findings.setdefault(path, Finding(written, value, outcome, text))
            return None
        if path == ("zero_optimization",) and isinstance(unquote(value), bool):
            value = {"stage": int(unquote(value))}  # From before there were stages.
        if path in _SECTIONS_OR_FLAGS and isinstance(unquote(value), bool):
            value = {"enabled": value}
        if path in (("optimizer",), ("scheduler",)) and value == {}:
            return None
        subsection = model.subsection(name, siblings)
        if subsection is not None and isinstance(value, dict):
            return self._walk(subsection, value, path, f"{written}.")
        if name == "params" and isinstance(value, dict):
            return self._pass_on(value, path, written)
        key = model.key(name)
        if key.support is Support.WORKS:
            self.findings[path] = Finding(written, value, Outcome.WORKS, key.text)
        elif key.support is Support.HINT:
            self.findings[path] = Finding(written, value, Outcome.HINT, key.text)
        else:  # Validation refuses it if it is switched on.
            self.findings[path] = Finding(written, value, Outcome.OFF, "It is switched off.")
        return value

    def _pass_on(self, arguments: dict[Any, Any], path: Path, written: str) -> dict[str, Any]:
        """The arguments of a class that has no model here."""
        for name, value in arguments.items():
            outcome, text = Outcome.WORKS, "Passed to the class."
            if is_auto(value):
                outcome, text = Outcome.AUTO, "Left out, unless the caller fills it in."
            self.findings[(*path, str(name))] = Finding(f"{written}.{name}", value, outcome, text)
        return {str(name): value for name, value in arguments.items() if not is_auto(value)}

    def _note_unknown(self, model: type[Section], path: Path, written: str, value: Any) -> None:
        if path[-1].lower().startswith(_COMMENT_PREFIXES):
            self.findings[path] = Finding(written, value, Outcome.HINT, "A comment.")
        else:
            text = f"Unknown key. {_suggest(model, path)}"
            self.findings[path] = Finding(written, value, Outcome.UNKNOWN, text)


def _nest_dotted_keys(model: type[Section], given: dict[Any, Any]) -> dict[Any, Any]:
    """Move `"section.key": value`, as TRL writes it, into its section, where it overrides."""
    nested = dict(given)
    for dotted, value in given.items():
        head, _, rest = str(dotted).partition(".")
        is_section = rest and head in model.model_fields and model.subsection(head, given)
        if is_section and isinstance(nested.get(head, {}), dict):
            nested[head] = {**nested.get(head, {}), rest: value}
            del nested[dotted]
    return nested


def _describe_default(model: type[Section], name: str) -> str:
    key, field = model.key(name), model.model_fields[name]
    if key.support is Support.HINT:
        return key.text
    if key.needed or field.is_required():
        return "It has no default, so the caller must fill it in."
    if field.default is None or isinstance(field.default, Section):
        return "Left unset, unless the caller fills it in."
    return f"Becomes {show(field.default)}, unless the caller fills it in."


def sections(
    model: type[Section] = Config, path: Path = ()
) -> Iterator[tuple[Path, type[Section]]]:
    """Every section with its path, the arguments of each known optimizer and schedule included."""
    yield path, model
    for name in model.model_fields:
        if subsection := model.subsection(name, {}):
            yield from sections(subsection, (*path, name))
    if issubclass(model, BuilderConfig):
        for params in dict.fromkeys(model.known_types.values()):
            yield (*path, "params"), params


@functools.cache
def _places() -> dict[str, list[Path]]:
    """For every spelling of a key, the paths at which it is known."""
    places: dict[str, list[Path]] = {}
    for path, section in sections():
        for spelling, name in section.spellings().items():
            places.setdefault(spelling, []).append((*path, name))
    return places


def _suggest(model: type[Section], path: Path) -> str:
    """Point to the key's place if it exists elsewhere, or else to the nearest name."""
    here, name = path[:-1], path[-1].strip().lower().replace("-", "_")
    options = {
        spelling: [place for place in places if place[:-1] != here]
        for spelling, places in _places().items()
    }
    options |= {spelling: [(*here, field)] for spelling, field in model.spellings().items()}
    known = [spelling for spelling, places in options.items() if places]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    nearest = nearest or difflib.get_close_matches(name, model.spellings(), n=1, cutoff=0.6)
    if not nearest:
        is_argument = here[-1:] == ("params",)
        return (
            f"This type takes {', '.join(model.model_fields)}."
            if is_argument
            else "No key resembles it."
        )
    places = options[nearest[0]]
    nearby = [place for place in places if place[:1] == here[:1]]
    choices = " or ".join(dict.fromkeys(".".join(place) for place in nearby or places))
    is_misplaced = nearest[0] == name and name not in model.spellings()
    return f"It belongs at {choices}." if is_misplaced else f"Did you mean {choices}?"
