import json
import re
from pathlib import Path

from zerocore.config import load_config
from zerocore.config.reference import render_page, render_schema

DOCS = Path(__file__).parents[2] / "docs"
REMEDY = "Run `python -m zerocore.config.reference docs`."


def test_the_page_is_current():
    page = (DOCS / "config.md").read_text(encoding="utf-8")
    assert page == render_page(page), REMEDY


def test_the_schema_is_current():
    schema = (DOCS / "config.schema.json").read_text(encoding="utf-8")
    assert json.loads(schema) == json.loads(render_schema()), REMEDY


def test_the_pages_example_loads_strictly():
    page = (DOCS / "config.md").read_text(encoding="utf-8")
    example = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert load_config(example | {"strict": True}).zero_optimization.stage == 3
