"""The training benchmark, on a model so small that its figures mean nothing."""

import json
import subprocess
import sys
from pathlib import Path

COMPARE = Path(__file__).parents[1] / "benchmarks/training/compare.py"
TINY = ["--width=16", "--depth=1", "--vocabulary=16", "--context=4", "--tokens=4", "--steps=3"]


def test_contenders_take_turns_and_reach_one_loss(tmp_path):
    output = tmp_path / "results.json"
    arguments = [*TINY, "--only=floor|zerocore 1$|DDP", f"--json={output}"]
    printed = subprocess.check_output([sys.executable, COMPARE, *arguments], text=True)
    (results,) = json.loads(output.read_text())
    assert list(results) == ["floor", "zerocore 1", "DDP"]
    assert printed.count("| floor |") == 1
    assert all(len(result["steps"]) == 3 and result["memory"] > 0 for result in results.values())
    floor, ours, ddp = (result["loss"] for result in results.values())
    assert abs(ours - ddp) < (floor - ours) / 100
