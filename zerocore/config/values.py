"""The kinds of value that keys take, each with the spellings it accepts and its error phrase."""

import contextlib
import json
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    StrictBool,
    WithJsonSchema,
)
from pydantic_core import CoreSchema, core_schema


@dataclass(frozen=True)
class Expects:
    """Says what a value should be, both in the reference and in place of pydantic's errors."""

    phrase: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.custom_error_schema(
            handler(source), "bad_value", custom_error_message=f"Use {self.phrase}."
        )


def unquote(value: Any) -> Any:
    """Turn "5e8" and "true" into what they spell, and leave anything else as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value) if not value.strip().lstrip("+-").isdigit() else int(value)
        return {"true": True, "false": False}.get(value.strip().lower(), value)
    return value


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def show(value: Any) -> str:
    """A value as a config file would spell it, cut to fit in a message."""
    text = json.dumps(value, default=repr, ensure_ascii=False, skipkeys=True)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _number(value: Any) -> Any:
    value = unquote(value)
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flag(value: Any) -> Any:
    value = unquote(value)
    return bool(value) if value in (0, 1) else value


def _flag_as_number(value: Any) -> Any:
    return int(value) if isinstance(value := unquote(value), bool) else value


def _size(value: Any) -> Any:
    # Callers compute sizes such as 0.9 * hidden_size ** 2.
    value = _number(value)
    return math.floor(value) if isinstance(value, float) and math.isfinite(value) else value


def _interval(value: Any) -> Any:
    value = _number(value)
    return None if value in (0, math.inf) else value


def _lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


_DTYPE_SPELLINGS = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "bfp16": "bfloat16",
}


def _dtype_name(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


AnyCase = BeforeValidator(_lowercase)
Numeric = BeforeValidator(_number)
_Real = Annotated[float, Field(allow_inf_nan=False)]

Flag = Annotated[StrictBool, BeforeValidator(_flag), Expects("true or false")]
Text = Annotated[str, Expects("a string")]
Names = Annotated[tuple[str, ...], Expects("a list of strings")]
Integer = Annotated[int, Numeric, Expects("a whole number")]
Count = Annotated[int, Field(ge=0), Numeric, Expects("a whole number, 0 or more")]
PositiveCount = Annotated[int, Field(ge=1), Numeric, Expects("a whole number, 1 or more")]
Size = Annotated[int, Field(ge=0), BeforeValidator(_size), Expects("a size, 0 or more")]
PositiveSize = Annotated[int, Field(ge=1), BeforeValidator(_size), Expects("a size, 1 or more")]
Interval = Annotated[
    Annotated[int, Field(ge=0)] | None,
    BeforeValidator(_interval),
    Expects("a number of steps, or 0 for never"),
]
CountOrAuto = Annotated[PositiveCount | Literal["auto"], Expects('1 or more, or "auto"')]
Number = Annotated[_Real, Field(ge=0), Numeric, Expects("a number, 0 or more")]
# DeepSpeed checks no type, so there true is 1.
NumberOrFlag = Annotated[Number, BeforeValidator(_flag_as_number), Expects("a number, 0 or more")]
PositiveNumber = Annotated[_Real, Field(gt=0), Numeric, Expects("a number above 0")]
Share = Annotated[_Real, Field(ge=0, le=1), Numeric, Expects("a number from 0 to 1")]
ProperShare = Annotated[_Real, Field(gt=0, lt=1), Numeric, Expects("a number above 0, below 1")]
PerGroup = Annotated[
    Number | list[Number], Expects("a number, 0 or more, or one for each parameter group")
]
_Beta = Annotated[_Real, Field(ge=0, lt=1), Numeric]
Betas = Annotated[tuple[_Beta, _Beta], Expects("two numbers, each 0 or more and below 1")]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"],
    BeforeValidator(_dtype_name),
    WithJsonSchema({"enum": ["fp32", "fp16", "bf16", "float32", "float16", "bfloat16"]}),
    Expects('"fp32", "fp16" or "bf16"'),
]
StateDtype = Annotated[
    Literal["float32", "bfloat16", "int8"],
    BeforeValidator(_dtype_name),
    WithJsonSchema({"enum": ["fp32", "bf16", "int8", "float32", "bfloat16"]}),
    Expects('"fp32", "bf16" or "int8"'),
]
HalfDtype = Annotated[
    Literal["float16", "bfloat16"],
    BeforeValidator(_dtype_name),
    WithJsonSchema({"enum": ["fp16", "bf16", "float16", "bfloat16"]}),
    Expects('"fp16" or "bf16"'),
]


def _is_enabled(section: Any) -> Any:
    """A section's own `enabled` key, or else whether any section inside it is enabled."""
    if not isinstance(section, dict):
        return False if is_auto(section) else unquote(section)
    if "enabled" in section:
        return _is_enabled(section["enabled"])
    return any(_is_enabled(inner) for inner in section.values() if isinstance(inner, dict))


def _is_present(section: Any) -> Any:
    if isinstance(section, dict) and "enabled" not in section:
        return bool(section)
    return _is_enabled(section)


#: A number of ranks, for which 0 means 1.
GroupSize = Annotated[Count, AfterValidator(lambda size: size or 1)]

# Sections of features that zerocore lacks. All that is kept of one is whether it is switched on.
_Opaque = Annotated[bool, WithJsonSchema({"type": ["object", "boolean"]}), Expects("a section")]
Switch = Annotated[_Opaque, BeforeValidator(_is_enabled)]
SwitchedByPresence = Annotated[_Opaque, BeforeValidator(_is_present)]
