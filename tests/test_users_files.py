"""Each file that zerocore reads: as people type it, beyond its limits, and as fuzzing spoilt it."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch

from tests.checkpoint.test_bad_input import rewritten
from tests.checkpoint.write_with_deepspeed import DATA
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint as read_weights
from zerocore.checkpoint.from_deepspeed import convert
from zerocore.cli.main import main
from zerocore.config import load_config
from zerocore.errors import CheckpointError, ConfigError, ZerocoreError
from zerocore.launcher.exports import collect_exports
from zerocore.launcher.hosts import read_hostfile

MANIFEST = Path("saved/global_step3/manifest.json")
MODEL_FILE = Path("deepspeed/global_step3/mp_rank_00_model_states.pt")
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

READERS = {
    "config.json": lambda: load_config("config.json"),
    "hostfile": lambda: read_hostfile(Path("hostfile")),
    ".deepspeed_env": collect_exports,
    "saved/latest": lambda: read_weights("saved"),
    str(MANIFEST): lambda: read_weights("saved"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(DATA / "version1", "saved")
    shutil.copytree(DATA / "deepspeed_stage1", "deepspeed")


def read(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return READERS[str(name)]()


@pytest.mark.parametrize("name", READERS)
def test_a_file_of_8_gb_is_refused_unread(name):
    with open(name, "wb") as file:
        file.truncate(8 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(ZerocoreError, match=rf"{name} .*(1 MB|limit is [\d,]+)"):
            READERS[name]()
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


REFUSALS = [
    (MANIFEST, "[" * 200_000, "nested over 200 levels"),
    (MANIFEST, '{"a":' * 200_000, "nested over 200 levels"),
    ("saved/latest", "global_step3".encode("utf-16"), "Save it as UTF-8"),
    ("config.json", json.dumps(dict.fromkeys(range(70_000), 0)), "70,000 keys.* limit is 1,000"),
    ("config.json", "zero_optimization:\n  stage: 3\n", "is YAML"),
    ("config.json", '```json\n{"train_batch_size": 1}\n```', "Markdown fence"),
    ("hostfile", "".join(f"h{n} slots=9999\n" for n in range(50_000)), ":101: .* 1,000,000"),
    ("hostfile", "a slots=1".encode("utf-16-le"), "Save it as UTF-8"),
    ("hostfile", "a slots=1\n\ufeffb slots=1", r":2: expected .*\\ufeffb"),
    ("hostfile", "x" * 900_000, r"not 'x{100}'\.$"),
    (".deepspeed_env", "A=" + "x" * 200_000, ":1 is over the limit of 131,071 bytes"),
    (".deepspeed_env", 'A="two\nlines"', ":1: the quote is not closed"),
    (".deepspeed_env", "A=\u201ceth0\u201d", "curly quotes"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[c[2] for c in REFUSALS])
def test_a_refusal_names_its_cause(name, content, message):
    with pytest.raises((CheckpointError, ConfigError), match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('"eth0"  # note', "eth0"),
        ('eth0\t# it\'s "fast"', "eth0"),
        ("'eth0' # or 'ib0'", "eth0"),
        (' "a # b" ', "a # b"),
        ("a#b", "a#b"),
        ("#b", "#b"),
        (" # note", ""),
        ('"-a" -b', '"-a" -b'),
        ('{"a": "b"}', '{"a": "b"}'),
    ],
)
def test_a_variables_value(text, value):
    assert read(".deepspeed_env", f"\ufeffCARD={text}\r\n")["CARD"] == value


def test_files_as_windows_saves_them():
    assert read("hostfile", "\ufeffa slots = 2\r\nb\tslots=1 # old\r\n") == {"a": [0, 1], "b": [0]}
    expected = read_weights("saved")
    pretty = json.dumps(json.loads(MANIFEST.read_text()), indent=2).replace("\n", "\r\n")
    for name, text in [("saved/latest", "global_step3\r\n"), (MANIFEST, pretty)]:
        torch.testing.assert_close(read(name, f"\ufeff{text}"), expected, rtol=0, atol=0)


def test_accents_in_an_ascii_locale():
    Path("config.json").write_bytes('{"train_batch_size": 1, "größe": "é"}'.encode())
    Path(".deepspeed_env").write_bytes("NAME=José".encode())
    script = """
import subprocess
from zerocore.cli.main import main
from zerocore.launcher.exports import collect_exports
subprocess.run(["/usr/bin/printenv", "NAME"], env=collect_exports())
raise SystemExit(main(["check", "config.json"]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | ASCII_LOCALE)
    assert output.startswith("José\n".encode()) and b"The config can be used" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("compute_environment: LOCAL_MACHINE\nnum_processes: 8\n", "deepspeed_config_file"),
        ("deepspeed_config:\n  zero_stage: 3\ntpu_env:\n- a\n", "config of accelerate's"),
        ('{"compute_environment": "LOCAL_MACHINE"}', "config of accelerate's"),
        ('{"_name_or_path": "gpt2", "n_layer": 12}', "none of a DeepSpeed config's keys"),
    ],
)
def test_check_says_what_another_file_is(text, message, capsys):
    Path("given").write_text(text)
    assert main(["check", "given"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, value: value.update(dtype="float31"), "no tensor's dtype"),
        (lambda _, value: value.update(numel=10**12), "which its shape does not"),
        (lambda _, value: value["chunks"].pop(), "leave elements out"),
        (lambda _, value: value["chunks"][0].__setitem__(3, 2**70), "lies outside"),
        (lambda whole, _: whole["records"][0].pop("shape"), "has no shape"),
        (lambda whole, _: whole.update(records=whole["records"][:1]), "lacks the progress"),
        (
            lambda whole, _: [f.update(header_size=10**12) for f in whole["files"].values()],
            "header",
        ),
    ],
)
def test_a_manifest_that_contradicts_itself(edit, message):
    def edited(text):
        whole = json.loads(text)
        edit(whole, whole["records"][0]["arrays"]["value"])
        return json.dumps(whole)

    with pytest.raises(CheckpointError, match=f"is damaged: .*{message}"):
        read(MANIFEST, rewritten(edited)(MANIFEST.read_bytes()))


def repack(compression=zipfile.ZIP_STORED, edit_pickle=lambda data: data):
    with zipfile.ZipFile(MODEL_FILE) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(MODEL_FILE, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, edit_pickle(data) if name.endswith(".pkl") else data)


def flip_a_bit_of_a_tensor():
    data = bytearray(MODEL_FILE.read_bytes())
    tensor = max(torch.load(MODEL_FILE)["module"].values(), key=torch.numel)
    data[data.index(tensor.numpy().tobytes())] ^= 1
    MODEL_FILE.write_bytes(data)


def claim_a_pickle_of_4_gb():
    data = bytearray(MODEL_FILE.read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 4 * 10**9)  # Its first entry's size.
    MODEL_FILE.write_bytes(data)


def give_a_tensor_for_a_shape():
    content = torch.load(MODEL_FILE)
    shapes = content["param_shapes"][0]
    shapes[next(iter(shapes))] = torch.rand(500)
    torch.save(content, MODEL_FILE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (flip_a_bit_of_a_tensor, "is damaged"),
        (lambda: repack(edit_pickle=lambda data: data[:300]), "is damaged"),
        (lambda: repack(zipfile.ZIP_DEFLATED), "has been compressed"),
        (claim_a_pickle_of_4_gb, "limit is 1,073,741,824"),
        (give_a_tensor_for_a_shape, "not laid out"),
    ],
)
def test_a_spoilt_checkpoint_of_deepspeeds(spoil, message):
    spoil()
    with pytest.raises(CheckpointError, match=message) as caught:
        convert("deepspeed", "out")
    assert len(str(caught.value)) < 500 and not os.listdir("out")


def test_client_state_that_is_too_deep_is_left_behind(capsys):
    deep = b"X\4\0\0\0deep" + b"]" * 200_000 + b"a" * 199_999 + b"s."
    repack(edit_pickle=lambda data: data.removesuffix(b".") + deep)
    convert("deepspeed", "out")
    assert "client_state['deep'] is left behind" in capsys.readouterr().err
    assert read_weights("out").keys() == read_weights("saved").keys()
