"""Checks zerocore on this machine's GPUs, measures it against its targets, and writes one report.

    make gpu-check [ARGS="--only kernels parity"]

Without a GPU it rehearses the same checks at small sizes, and judges no target.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import zerocore
from benchmarks.gpu_check.findings import FAILED, MISSED, Finding
from benchmarks.gpu_check.worker import ALONE, ON_ALL_RANKS

ROOT = Path(__file__).resolve().parents[2]
WORKER = Path(__file__).resolve().with_name("worker.py")
OUTPUT_KEPT = 6000  # Characters of a failed check's.


def parse_arguments() -> argparse.Namespace:
    on_gpu, names = zerocore.get_accelerator().name != "cpu", [*ON_ALL_RANKS, *ALONE]
    ranks = zerocore.get_accelerator().device_count() if on_gpu else 2
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--ranks", type=int, default=ranks, help="default: one for each GPU")
    parser.add_argument("--small", action="store_true", default=not on_gpu, help="rehearse")
    parser.add_argument("--minutes", type=float, default=8, help="give up after this long")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    options = parser.parse_args()
    if options.ranks < 1 or (on_gpu and options.ranks > ranks):
        parser.error(f"--ranks is {options.ranks}. Use 1 or more, and one at most for each GPU.")
    return options


def run_checks(
    command: list[str], names: list[str], folder: Path, deadline: float
) -> Iterator[Finding]:
    """The checks share one job. After a failure, which may leave the device unusable, a new one."""
    while names:
        print(f"Running {', '.join(names)}", flush=True)
        output = run_until(deadline, [*command, *names])
        while names and (results := folder / f"{names[0]}.json").exists():
            yield from (Finding(*each) for each in json.loads(results.read_text()))
            names = names[1:]
        if names:
            reason = "out of time" if time.monotonic() >= deadline else "see its output below"
            yield Finding(names[0], FAILED, reason, output[-OUTPUT_KEPT:])
            names = names[1:]


def run_until(deadline: float, command: list[str]) -> str:
    """The command's output. None of its processes outlives this call."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONPATH": paths},
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return output.read()


def report(findings: list[Finding], options: argparse.Namespace, seconds: float) -> str:
    accelerator = zerocore.get_accelerator()
    versions = {"Python": platform.python_version(), "torch": version("torch")}
    if accelerator.name != "cpu":
        versions |= {"Triton": version("triton"), **accelerator.library_versions()}
    lines = [
        "# Rehearsal of the GPU check" if options.small else "# GPU check",
        "",
        f"{options.ranks} rank(s) on {accelerator.device_model()}, with "
        f"{accelerator.usable_cores()} host cores, in {seconds:.0f} s. "
        f"{', '.join(f'{name} {number}' for name, number in versions.items())}.",
        "",
        "| Check | Result | Detail |",
        "|---|---|---|",
        *(f"| {each.name} | {each.result} | {each.detail} |" for each in findings),
    ]
    for finding in findings:
        if finding.output:
            lines += ["", f"## Output of {finding.name}", "", "```", finding.output.strip(), "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    options, started = parse_arguments(), time.monotonic()
    deadline = started + 60 * options.minutes
    launcher = ["-m", "zerocore", f"--num_gpus={options.ranks}", "--no_local_rank"]
    options.report.write_text("")  # Fail now if it cannot be written.
    findings: list[Finding] = []
    with tempfile.TemporaryDirectory() as folder:
        job = {"folder": folder, "ranks": options.ranks, "is_small": options.small}
        for start, checks in ((launcher, ON_ALL_RANKS), ([], ALONE)):
            command = [sys.executable, *start, str(WORKER), json.dumps(job)]
            names = [name for name in checks if name in options.only]
            findings += run_checks(command, names, Path(folder), deadline)
    text = report(findings, options, time.monotonic() - started)
    options.report.write_text(text)
    print(f"\n{text}\nThis report is in {options.report}.")
    return any(finding.result in (FAILED, MISSED) for finding in findings)


if __name__ == "__main__":
    sys.exit(main())
