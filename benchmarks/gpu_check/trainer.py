"""Starts fine_tune.py as users start a script: under the launcher, which provides `deepspeed`."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.findings import PASSED, SKIPPED, Finding, Job

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def save_and_resume(job: Job) -> Iterator[Finding]:
    absent = [name for name in ("transformers", "accelerate") if not importlib.util.find_spec(name)]
    if absent:
        yield Finding(SKIPPED, f"it needs {' and '.join(absent)}")
        return
    folder = Path(job.folder, "trainer")
    launcher = [sys.executable, "-m", "zerocore", f"--num_gpus={job.gpus}", "--no_local_rank"]
    script = ["--module", "benchmarks.gpu_check.fine_tune", str(folder)]
    if subprocess.run([*launcher, *script], env=os.environ | OFFLINE).returncode:
        raise AssertionError("the fine-tune failed")
    yield Finding(PASSED, (folder / "summary").read_text())
