"""`make gpu-check`, rehearsed on the CPU, and how it judges checks that do not end well."""

import contextlib
import math
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu_check import layouts, processes, run
from benchmarks.gpu_check.backend_calls import counted
from benchmarks.gpu_check.cases import run_cases
from benchmarks.gpu_check.findings import (
    FAILED,
    MEASURED,
    PASSED,
    SKIPPED,
    UNFINISHED,
    Finding,
    Job,
)
from benchmarks.gpu_check.layouts import Layout
from benchmarks.gpu_check.running import Check, run_checks

PLAIN = Layout(1, layouts.no_job)
UNSUPPORTED = PLAIN._replace(is_supported=False)


def rehearse(folder, *arguments, absent=()):
    """Each row's result and detail by its title, and the report."""
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({absent}))"
    (folder / "sitecustomize.py").write_text(blocker)  # It works only if PYTHONPATH is kept.
    paths = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    options = " ".join([f"--report={folder}/report.md", *arguments])
    process = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={options}"],
        cwd=run.ROOT,
        env=os.environ | {"PYTHONPATH": paths, "ZEROCORE_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    report = (folder / "report.md").read_text()
    cells = [line[2:].split(" | ") for line in report.splitlines() if line.startswith("| ")]
    return {title: (result, detail) for title, result, detail, _ in cells[1:]}, report


def test_the_rehearsal_runs_every_check_without_the_development_packages(tmp_path):
    rows, report = rehearse(tmp_path, absent=("pytest", "cloudpickle", "transformers", "deepspeed"))
    assert report.startswith("# Rehearsal") and "Not reached" not in report
    assert rows.pop("Trainer saves and resumes") == (SKIPPED, "it needs transformers")
    result, reason = rows.pop("parity, two ranks on one device, NCCL")
    assert result == SKIPPED and "did not start" in reason
    assert [result for result, _ in rows.values()] == [PASSED] * 9 + [MEASURED] * 10, report


@pytest.mark.frameworks
def test_the_rehearsal_of_trainer(tmp_path):
    rows, report = rehearse(tmp_path, "--only=trainer")
    assert [result for result, _ in rows.values()] == [PASSED], report


def passes(job):
    yield Finding(PASSED, str(os.getpid()))


def raises(error, job):
    raise error


def dies(job):
    os._exit(3)


def hangs(job):
    yield Finding(PASSED, str(subprocess.Popen(["sleep", "600"]).pid))
    Path(job.folder, "hanging").touch()
    time.sleep(600)


def check(function, layout=PLAIN, **options):
    return Check("name", "title", layout, function, **options)


def findings_of(folder, *checks, seconds=200):
    job = Job(str(folder), gpus=1, is_small=True)
    return [row.finding for row in run_checks(checks, job, time.monotonic() + seconds)]


def test_checks_share_processes_until_one_fails_or_is_isolated(tmp_path):
    wrong = check(partial(raises, AssertionError("the reason")))
    checks = [check(passes), check(passes), wrong, check(passes, is_isolated=True), check(passes)]
    first, second, failed, *later = findings_of(tmp_path, *checks)
    assert first == second and len({first, *later}) == 3
    assert (failed.result, failed.detail) == (FAILED, "AssertionError: the reason")
    assert "in raises" in failed.output


WRONG = partial(raises, AssertionError())
NO_MEMORY = partial(raises, torch.OutOfMemoryError())
BACKEND_ERROR = partial(raises, dist.DistBackendError())
ENDINGS = {
    "a crash": (check(dies), FAILED),
    "a wrong figure": (check(WRONG, is_figure=True), FAILED),
    "a figure that does not fit": (check(NO_MEMORY, is_figure=True), SKIPPED),
    "a peer's error": (check(WRONG, is_peer=True), SKIPPED),
    "the backend's error": (check(BACKEND_ERROR), FAILED),
    "no start": (check(passes, Layout(1, BACKEND_ERROR)), FAILED),
    "unsupported, the backend's error": (check(BACKEND_ERROR, UNSUPPORTED), SKIPPED),
    "unsupported, no start": (check(passes, UNSUPPORTED._replace(join=dies)), SKIPPED),
    "unsupported, but wrong": (check(WRONG, UNSUPPORTED), FAILED),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_an_error_means(tmp_path, ending):
    failing, expected = ENDINGS[ending]
    assert [finding.result for finding in findings_of(tmp_path, failing)] == [expected]


@pytest.mark.parametrize(("is_figure", "expected"), [(False, FAILED), (True, UNFINISHED)])
def test_a_hang_is_located_and_ended_with_its_children(tmp_path, monkeypatch, is_figure, expected):
    rows = run_checks([check(hangs, is_figure=is_figure)], Job(str(tmp_path), 1, True), math.inf)
    child = next(rows).finding
    while not (tmp_path / "hanging").exists():
        time.sleep(0.01)
    monkeypatch.setattr(processes, "wait", lambda connections, timeout: [])  # Its time is up.
    (hung,) = (row.finding for row in rows)
    assert hung.result == expected and "in hangs" in hung.output
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(int(child.detail)).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def test_running_out_of_time_is_no_failure(tmp_path):
    *_, stopped, unstarted = findings_of(tmp_path, check(hangs), check(passes), seconds=0.2)
    assert (stopped.result, unstarted.result) == (UNFINISHED, UNFINISHED)


def test_a_failure_sets_the_status_and_the_report_is_written_after_each_row(tmp_path, monkeypatch):
    report = tmp_path / "report.md"
    checks = [check(WRONG), Check("name", "second", PLAIN, partial(quotes, report))]
    monkeypatch.setattr(run, "all_checks", lambda gpus: checks)
    monkeypatch.setattr(run.report, "heading", lambda job: "")
    monkeypatch.setattr(run.torch, "set_num_threads", lambda count: None)
    with mock.patch.dict(os.environ):
        assert run.main([f"--report={report}"]) == 1
    assert "| second | passed | Not reached: second. |" in report.read_text()


def quotes(report, job):
    yield Finding(PASSED, re.search("Not reached.*", report.read_text())[0])


def three_cases(job):
    wrong = partial(WRONG, job)
    run_cases({"first": wrong, "second": lambda: None, "third": wrong})


def test_a_single_rank_runs_on_after_a_case_fails_and_must_reach_the_backend(tmp_path):
    alone = Layout(1, layouts.as_users_do)
    checks = [check(three_cases, alone), check(counted(passes), alone)]
    cases, around = findings_of(tmp_path, *checks)
    assert cases.detail == "AssertionError: 2 of 3 runs failed" and "third: " in cases.output
    assert around.result == FAILED and "went around the backend" in around.detail
