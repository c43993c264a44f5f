"""How a key is declared: beside its field, as working, as a hint or as refused."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError


class Support(enum.Enum):
    WORKS = "works"
    HINT = "hint"
    REFUSED = "refused"


@dataclass(frozen=True)
class Key:
    """What zerocore does about one key."""

    support: Support
    text: str
    aliases: tuple[str, ...] = ()
    warns: bool = False  # A hint whose absence the user would notice.
    needed: bool = False  # Has no default, yet may stay "auto" until the object is built.


def works(default: Any, effect: str, *aliases: str) -> Any:
    """A key that takes effect, and its other spellings."""
    return _field(default, Key(Support.WORKS, effect, aliases))


def needed(effect: str) -> Any:
    """An argument that takes effect and has no default."""
    return _field(None, Key(Support.WORKS, effect, needed=True))


def hint(reason: str, *aliases: str, warns: bool = False) -> Any:
    """A key that is checked and accepted, with the reason why it needs no effect here."""
    return _field(None, Key(Support.HINT, reason, aliases, warns=warns))


def refused(reason: str, off: Any = False) -> Any:
    """A key that is an error unless it has its `off` value, or is a number below that."""
    return _field(off, Key(Support.REFUSED, reason))


def refusal(reason: str) -> PydanticCustomError:
    """The error that a validator raises for a feature that zerocore lacks."""
    return PydanticCustomError("refused", "{reason}", {"reason": reason})


def _field(default: Any, key: Key) -> Any:
    field = Field(default)
    field.metadata.append(key)
    return field


class Section(BaseModel):
    """One object of the config. `load_config` takes out "auto" and unknown keys beforehand."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    @functools.cache
    def key(cls, name: str) -> Key:
        return next(item for item in cls.model_fields[name].metadata if isinstance(item, Key))

    @classmethod
    @functools.cache
    def spellings(cls) -> dict[str, str]:
        """The field behind every name that this section answers to."""
        return {
            spelling: name
            for name in cls.model_fields
            for spelling in (name, *cls.key(name).aliases)
        }

    @classmethod
    def subsection(cls, name: str, given: Mapping[str, Any]) -> "type[Section] | None":
        """The model of the object under `name`, which may depend on the keys given beside it."""
        annotation = cls.model_fields[name].annotation
        for option in (annotation, *get_args(annotation)):
            if isinstance(option, type(Section)) and issubclass(option, Section):
                return option
        return None

    @field_validator("*")
    @classmethod
    def _refuse_when_on(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        key, off = cls.key(name), cls.model_fields[name].default
        if key.support is Support.REFUSED and (
            value != off if isinstance(off, str) else value > off
        ):
            raise refusal(key.text)
        return value
