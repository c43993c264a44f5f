"""Writes the config reference and the JSON Schema: `python -m zerocore.config.reference docs`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from zerocore.config.builders import BuilderConfig
from zerocore.config.keys import Key, Section, Support
from zerocore.config.root import Config
from zerocore.config.survey import sections
from zerocore.config.values import Expects, show

MARKER = "<!-- The rest is written by `python -m zerocore.config.reference docs`. -->"


def render_page(page: str) -> str:
    """The page with everything after the marker written anew."""
    introduction = page.partition(MARKER)[0]
    tables = (f"## {_title(path, model)}\n\n{_tables(model)}" for path, model in sections())
    return f"{introduction}{MARKER}\n\n" + "\n".join(tables)


def render_schema() -> str:
    """A schema for editors. It knows each value's plain spelling, null and "auto"."""
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "zerocore config",
        "$defs": {"default": {"enum": ["auto", None]}},
        **_section_schema(Config),
    }
    return json.dumps(schema, indent=1) + "\n"


def _title(path: tuple[str, ...], model: type[Section]) -> str:
    if not path:
        return "Top level"
    title = f"`{'.'.join(path)}`"
    owner = Config.subsection(path[0], {})
    if path[-1] == "params" and owner is not None and issubclass(owner, BuilderConfig):
        title += " of " + " and ".join(_types_taking(owner, model))
    return title


def _types_taking(owner: type[BuilderConfig], params: type[Section]) -> list[str]:
    return [name for name, model in owner.known_types.items() if model is params]


def _tables(model: type[Section]) -> str:
    rows: dict[Support, list[list[str]]] = {support: [] for support in Support}
    for name, field in model.model_fields.items():
        key = model.key(name)
        cells = [", ".join(f"`{spelling}`" for spelling in (name, *key.aliases))]
        if key.support is Support.WORKS:
            cells += [_expected(field), _default(field, key)]
        rows[key.support].append([*cells, key.text + (" Warns when on." if key.warns else "")])
    headers = {
        Support.WORKS: ["Key", "Value", "Default", "Effect"],
        Support.HINT: ["Hint", "Why it has no effect"],
        Support.REFUSED: ["Refused when on", "Message"],
    }
    return "\n".join(_table(headers[kind], rows[kind]) for kind in Support if rows[kind])


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _expected(field: FieldInfo) -> str:
    options = get_args(field.annotation)
    inner = [item for option in options for item in getattr(option, "__metadata__", ())]
    phrases = [item.phrase for item in (*inner, *field.metadata) if isinstance(item, Expects)]
    return phrases[-1] if phrases else "a section"


def _default(field: FieldInfo, key: Key) -> str:
    if key.needed or field.is_required():
        return "needed"
    if field.default is None or isinstance(field.default, Section):
        return ""
    return "no limit" if field.default == sys.maxsize else f"`{show(field.default)}`"


def _section_schema(model: type[Section]) -> dict[str, Any]:
    properties = {name: _key_schema(model, field) for name, field in model.spellings().items()}
    schema: dict[str, Any] = {"type": "object", "properties": properties}
    if issubclass(model, BuilderConfig):
        properties["type"]["examples"] = list(model.known_types)
        schema["allOf"] = [
            {
                "if": {"properties": {"type": {"enum": _types_taking(model, params)}}},
                "then": {"properties": {"params": _section_schema(params)}},
            }
            for params in dict.fromkeys(model.known_types.values())
        ]
    return schema


def _key_schema(model: type[Section], name: str) -> dict[str, Any]:
    field, key = model.model_fields[name], model.key(name)
    if subsection := model.subsection(name, {}):
        value = _section_schema(subsection)
    else:
        annotation: Any = Annotated[(field.annotation, *field.metadata)]
        value = TypeAdapter(annotation).json_schema()
        value.pop("additionalProperties", None)  # Only some versions of pydantic spell it out.
    prefix = {Support.WORKS: "", Support.HINT: "No effect. ", Support.REFUSED: "Refused when on. "}
    schema = {"description": prefix[key.support] + key.text}
    if _default(field, key).startswith("`"):
        schema["default"] = field.default
    return {**schema, "anyOf": [value, {"$ref": "#/$defs/default"}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", type=Path, help="the folder that holds config.md")
    docs = parser.parse_args().docs
    page = docs / "config.md"
    page.write_text(render_page(page.read_text(encoding="utf-8")), encoding="utf-8")
    (docs / "config.schema.json").write_text(render_schema(), encoding="utf-8")


if __name__ == "__main__":
    main()
