import base64
import json

import pytest

from zerocore.config import load_config, read_config
from zerocore.errors import ConfigError

CLEAN = {
    "train_batch_size": 8,
    "fp16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.001, "betas": [0.9, 0.95]}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 200_000_000},
}
TEXT = json.dumps(CLEAN, indent=2)
BY_HAND = """// Für zwei Ränge
{
  train_batch_size: 8,  # in all
  /* precision */ 'fp16': {"enabled": true,},
  "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.95,]}}
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 2e8},
}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("text", [TEXT, BY_HAND], ids=["json", "hjson"])
def test_files_as_people_save_them(path, text, encoding, newline):
    path.write_text(text, encoding=encoding, newline=newline)
    assert read_config(path) == read_config(str(path)) == CLEAN


@pytest.mark.parametrize(
    "source", [CLEAN, TEXT, BY_HAND, base64.urlsafe_b64encode(TEXT.encode()).decode()]
)
def test_sources_other_than_files(source):
    assert read_config(source) == CLEAN


def test_the_callers_dict_is_neither_changed_nor_shared():
    given = {"fp16": {"enabled": "auto"}, "zero_optimization.stage": "1", "optimizer": {}}
    before = json.dumps(given)
    load_config(given)
    read_config(given)["fp16"]["enabled"] = True
    assert json.dumps(given) == before


def test_a_typed_config_survives_the_round_trip(capsys):
    config = load_config(CLEAN)
    assert load_config(config) is config
    assert load_config(read_config(config)).model_dump() == config.model_dump()
    assert capsys.readouterr().err == ""


def test_the_infinity_that_json_dump_writes():
    config = load_config(json.dumps({"steps_per_print": float("inf"), "train_batch_size": 2}))
    assert (config.steps_per_print, config.train_batch_size) == (None, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n  "fp16": {\n    "enabled" true\n  }\n}', r"config.json, line 3, column 15"),
        (b'{\n  "a": 1,\n', r"config.json, line 3, column 1"),
        (b'{"a": 1}\n}', r"config.json, line 2, column 1"),
        (b'{"a": 1} /* open', r"config.json.*syntax error"),
        (b'{"fp16": {"enabled": true, "enabled": false}}', "duplicate key fp16.enabled"),
        (b'{"a": 1, "a": 1,}', "duplicate key a"),
        (b'{"a": "' + b"x" * 1_000_000 + b'"}', "over 1 MB"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "over 64 levels"),
        (b"[" * 100_000, "over 64 levels"),
        (b"// hjson\n" + b"[" * 100_000, "over 64 levels"),
        (b"[1, 2]", "holds no object"),
        (b"", "holds no object"),
        ('{"a": "é"}'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_config(path)


def test_64_levels_are_allowed():
    text = '{"a":' * 64 + "1" + "}" * 64
    assert read_config(text) == json.loads(text)


def test_a_dict_that_contains_itself():
    given = {}
    given["self"] = given
    with pytest.raises(ConfigError, match="over 64 levels"):
        read_config(given)


def test_sources_that_are_no_config(tmp_path):
    with pytest.raises(ConfigError, match=r"'no_such_config\.json': No such file"):
        read_config("no_such_config.json")
    with pytest.raises(ConfigError, match="Is a directory"):
        read_config(tmp_path)
    with pytest.raises(ConfigError, match="NoneType"):
        read_config(None)
