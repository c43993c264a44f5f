"""DeepSpeed's other commands, under `zerocore exec`."""

import base64
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

RANK = """
import os, sys
names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
os.write(1, " ".join([*map(os.environ.get, names), *sys.argv[1:]]).encode() + b"\\n")
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROCORE_ACCELERATOR", "cpu")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("rank.py").write_text(RANK)


def start(*command):
    command = [sys.executable, "-m", "zerocore", "exec", "--", *command]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return sorted(output.splitlines()) if status == 0 else errors


def module(name, *arguments):
    return start(sys.executable, "-m", f"deepspeed.{name}", *arguments)


def job_flags(**hosts):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    info = base64.urlsafe_b64encode(json.dumps(hosts).encode()).decode()
    return [f"--world_info={info}", f"--master_port={port}"]


def test_the_other_launchers_are_zerocores():
    flags = ["--dry_run", "--num_gpus", "2", "rank.py"]
    for process in (start("ds", *flags), start("deepspeed.pt", *flags)):
        assert sum(line.startswith("rank ") for line in finish(process)) == 2
    assert finish(module("launcher.runner", "rank.py", "-x")) == ["0 1 0 --local_rank=0 -x"]
    assert "no script 'absent.py'" in finish(module("launcher.runner", "absent.py"), status=2)


def test_launch_starts_one_nodes_ranks():
    alone = module("launcher.launch", *job_flags(any=[0, 1]), "--no_local_rank", "rank.py", "-x")
    assert finish(alone) == ["0 2 0 -x", "1 2 1 -x"]
    flags = [*job_flags(**{"127.0.0.1": [0], "localhost": [0]}), "--no_local_rank"]
    nodes = [module("launcher.launch", *flags, f"--node_rank={n}", "rank.py") for n in range(2)]
    assert [finish(node) for node in nodes] == [["0 2 0"], ["1 2 0"]]
    assert "in base64" in finish(module("launcher.launch", "--world_info=x", "rank.py"), status=2)


@pytest.mark.parametrize("change", ["EXPORT_ENVS.append('OWN')", "EXPORT_ENVS = ['OWN']"])
def test_a_script_adds_to_the_forwarded_variables(monkeypatch, change):
    monkeypatch.setitem(os.environ, "OWN_NAME", "1")
    script = (
        f"from deepspeed.launcher import runner; runner.{change}; "
        "runner.main(args=['--dry_run', 'rank.py'])"
    )
    assert "OWN_NAME" in "".join(finish(start(sys.executable, "-c", script)))


def test_the_report_and_the_checkpoint_commands():
    reports = [start("ds_report", "--hide_operator_status"), module("env_report")]
    assert "zerocore convert" in finish(module("checkpoint.ds_to_universal"), status=1)
    saved = Path(__file__).parents[1] / "checkpoint/data/version1"
    finish(module("utils.zero_to_fp32", str(saved), "out"))
    assert Path("out/pytorch_model.bin").exists()
    assert all("accelerator" in "".join(finish(report)) for report in reports)
