"""Checks zerocore on this machine's GPUs, measures it, and writes one report.

    make gpu-check [ARGS="--only kernels parity"]

Without a GPU it rehearses the same checks at small sizes. Only a wrong result makes it fail.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.gpu_check import report
from benchmarks.gpu_check.checks import all_checks
from benchmarks.gpu_check.findings import FAILED, Job
from benchmarks.gpu_check.running import Row, run_checks
from zerocore import get_accelerator

ROOT = Path(__file__).resolve().parents[2]
# All ranks are on this host, which may have no other interface.
DEFAULTS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    on_gpu = get_accelerator().name != "cpu"
    gpus = get_accelerator().device_count() if on_gpu else 1
    names = list(dict.fromkeys(check.name for check in all_checks(gpus)))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--ranks", type=int, default=gpus, help="default: one for each GPU")
    parser.add_argument("--small", action="store_true", default=not on_gpu, help="rehearse")
    parser.add_argument("--minutes", type=float, default=9, help="give up after this long")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    options = parser.parse_args(argv)
    if options.ranks < 1 or (on_gpu and options.ranks > gpus):
        parser.error(f"--ranks is {options.ranks}. Use 1 or more, and one at most for each GPU.")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse_arguments(argv)
    deadline = time.monotonic() + 60 * options.minutes
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ.update(DEFAULTS | dict(os.environ), PYTHONPATH=paths)
    if options.small:  # More threads would only wait for each other.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    checks = [check for check in all_checks(options.ranks) if check.name in options.only]
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, options.ranks, options.small)
        heading = report.heading(job)
        options.report.write_text(report.report(heading, checks, rows))
        print(heading, end="\n\n", flush=True)
        for row in run_checks(checks, job, deadline):
            rows.append(row)
            options.report.write_text(report.report(heading, checks, rows))
            print(report.table_row(row), flush=True)
    failures = [row for row in rows if row.finding.result == FAILED]
    if failures:  # The table comes last, for those who see only the end of the output.
        print(*map(report.output_section, failures), "", *map(report.table_row, rows), sep="\n")
    print(f"\n{report.tally(rows)} The report is in {options.report}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
