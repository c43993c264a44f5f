"""The training benchmark, on a model so small that its figures mean nothing."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.ranks import FORK_SERVER

COMPARE = Path(__file__).parents[1] / "benchmarks/training/compare.py"
TINY = ["--width=16", "--depth=1", "--vocabulary=16", "--context=4", "--tokens=4", "--steps=3"]


def test_contenders_take_turns_and_reach_one_loss(tmp_path, monkeypatch, capsys):
    output = tmp_path / "results.json"
    arguments = [*TINY, "--only=floor|zerocore 1$|DDP", f"--json={output}"]
    monkeypatch.setattr(sys, "argv", [str(COMPARE), *arguments])
    monkeypatch.syspath_prepend(COMPARE.parent)
    # Six new interpreters would each import torch. test_gpu_check.py has the script start its own.
    forking = SimpleNamespace(get_context=lambda _: FORK_SERVER)
    monkeypatch.setattr("measuring.multiprocessing", forking)
    runpy.run_path(str(COMPARE), run_name="__main__")

    (results,) = json.loads(output.read_text())
    assert list(results) == ["floor", "zerocore 1", "DDP"]
    assert capsys.readouterr().out.count("| floor |") == 1
    assert all(len(result["steps"]) == 3 and result["memory"] > 0 for result in results.values())
    floor, ours, ddp = (result["loss"] for result in results.values())
    assert abs(ours - ddp) < (floor - ours) / 100
