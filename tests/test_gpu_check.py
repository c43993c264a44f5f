"""`make gpu-check`, rehearsed on the CPU with none of the development requirements."""

import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import run
from benchmarks.gpu_check.findings import FAILED, MET, MISSED, NOT_JUDGED, PASSED, Job

ABSENT = ("pytest", "cloudpickle", "transformers", "deepspeed")


def test_the_rehearsal_runs_every_check(tmp_path):
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    variables = {"PYTHONPATH": f"{run.ROOT}:{tmp_path}", "ZEROCORE_ACCELERATOR": "cpu"}
    process = subprocess.run(
        [sys.executable, run.__file__],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    report = Path(tmp_path, "gpu-check.md").read_text()
    results = [line.split(" | ")[1] for line in report.splitlines() if line.startswith("| ")]
    assert report.startswith("# Rehearsal")
    assert (results.count(PASSED), results.count(NOT_JUDGED), len(results)) == (7, 6, 14), report


def test_a_check_that_fails_or_hangs_is_reported_and_the_others_run(tmp_path):
    worker = """
import json, sys, time
for name in sys.argv[2:]:
    assert name != "failing", "the reason"
    time.sleep(600 * (name == "hanging"))
    with open(f"{sys.argv[1]}/{name}.json", "w") as file:
        json.dump([[name, "passed", ""]], file)
"""
    command = [sys.executable, "-c", worker, str(tmp_path)]
    names = ["first", "failing", "third"]
    first, failing, third = run.run_checks(command, names, tmp_path, time.monotonic() + 200)
    assert (first.result, failing.result, third.result) == (PASSED, FAILED, PASSED)
    assert "the reason" in failing.output
    (hanging,) = run.run_checks(command, ["hanging"], tmp_path, time.monotonic() + 0.2)
    assert (hanging.result, hanging.detail) == (FAILED, "out of time")


def test_targets_are_judged_at_full_size():
    job = Job("", ranks=1, is_small=False)
    assert [job.target("", is_met, "").result for is_met in (True, False)] == [MET, MISSED]
