"""`import deepspeed` under the launcher and `zerocore exec`, beside an installed DeepSpeed."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from zerocore.compat.alias import SHIM

NOTICE = "`import deepspeed` gives zerocore"

# As transformers and accelerate look for it, and then again in a child process.
PROBE = """
import importlib.metadata, importlib.util, json, os, subprocess, sys
found = [importlib.util.find_spec("deepspeed").origin, importlib.metadata.version("deepspeed")]
import deepspeed
child = [sys.executable, "-c", "import deepspeed; print(deepspeed.__version__)"]
in_child = subprocess.check_output(child, text=True).strip()
os.write(1, json.dumps([*found, deepspeed.__version__, in_child]).encode() + b"\\n")
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """A stand-in for a real DeepSpeed, on the user's own path."""
    site = tmp_path / "site"
    for name, text in {
        "deepspeed/__init__.py": "__version__ = '0.9.0'",
        "deepspeed/nvme.py": "",
        "deepspeed-0.9.0.dist-info/METADATA": "Name: deepspeed\nVersion: 0.9.0\n",
    }.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("ZEROCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ZEROCORE_ACCELERATOR", "cpu")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("probe.py").write_text(PROBE)
    return [str(site / "deepspeed/__init__.py"), "0.9.0", "0.9.0", "0.9.0"]


def zerocore(*arguments, status=0):
    command = [sys.executable, "-m", "zerocore", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result


def findings(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def shim_as(version):
    return [str(SHIM / "deepspeed/__init__.py"), version, version, version]


def test_ranks_and_their_children_get_zerocore_and_one_line_says_so():
    result = zerocore("--num_gpus", "2", "probe.py")
    assert findings(result) == [shim_as("0.20.3+zerocore")] * 2
    assert result.stderr.count(NOTICE) == 1


def test_the_deepspeed_command_is_zerocore_and_a_flag_turns_the_alias_off(installed):
    result = zerocore("exec", "--", "deepspeed", "--no_deepspeed_alias", "probe.py")
    assert findings(result) == [installed]
    assert "[zerocore] Starting 1 rank" in result.stderr and NOTICE not in result.stderr


def test_importing_zerocore_leaves_an_installed_deepspeed_alone(installed):
    script = "import zerocore.compat.alias, zerocore.compat.importer\n" + PROBE
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == installed


def test_the_reported_version_can_be_set(monkeypatch):
    monkeypatch.setenv("ZEROCORE_DEEPSPEED_VERSION", "0.15.4")
    for _cold_then_cached in range(2):
        assert findings(zerocore("exec", sys.executable, "probe.py")) == [shim_as("0.15.4")]


@pytest.mark.parametrize(
    ("version", "cache", "advice"),
    [("../1", "cache", "a version such as"), ("0.15.4", "probe.py", "Set ZEROCORE_CACHE_DIR")],
)
def test_a_version_that_cannot_be_declared(monkeypatch, version, cache, advice):
    monkeypatch.setenv("ZEROCORE_DEEPSPEED_VERSION", version)
    monkeypatch.setenv("ZEROCORE_CACHE_DIR", cache)
    assert advice in zerocore("exec", "true", status=2).stderr


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("import deepspeed.nvme", "ModuleNotFoundError"),
        ("from deepspeed import nvme", "ModuleNotFoundError"),
        ("import deepspeed; deepspeed.nvme", "AttributeError"),
    ],
)
def test_a_path_that_is_not_served_never_reaches_the_installed_one(statement, error):
    last_line = zerocore("exec", sys.executable, "-c", statement, status=1).stderr.splitlines()[-1]
    assert last_line.startswith(error)
    assert "zerocore, which does not provide deepspeed.nvme" in last_line


def test_exec_passes_on_arguments_and_status():
    script = 'printf "%s|" "$@"; exit 7'
    result = zerocore("exec", "--", "sh", "-c", script, "sh", "a b", "--", "-h", status=7)
    assert result.stdout == "a b|--|-h|"


def test_exec_names_a_missing_command():
    assert "Cannot run 'no-such-program'" in zerocore("exec", "no-such-program", status=127).stderr
    assert "name a command" in zerocore("exec", "--", status=2).stderr


@pytest.mark.frameworks
def test_accelerate_launch_finds_it_under_exec():
    if importlib.util.find_spec("accelerate") is None:
        pytest.skip("accelerate is not installed")
    flags = ["--use_deepspeed", "--num_processes", "2", "--main_process_port", "0", "probe.py"]
    result = zerocore("exec", "--", sys.executable, "-m", "accelerate.commands.launch", *flags)
    assert findings(result) == [shim_as("0.20.3+zerocore")] * 2
    assert result.stderr.count(NOTICE) == 1
