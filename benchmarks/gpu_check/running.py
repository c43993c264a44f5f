"""Running checks in their layouts, and deciding what it means when one does not end well."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.findings import FAILED, SKIPPED, UNFINISHED, Finding, Job
from benchmarks.gpu_check.layouts import Layout, Place
from benchmarks.gpu_check.processes import Processes, RankError


class Check(NamedTuple):
    name: str  # For `--only`. Several checks may share one.
    title: str
    layout: Layout
    run: Callable[[Job], Iterator[Finding]]
    is_figure: bool = False
    is_peer: bool = False  # It runs another library, whose errors are not zerocore's.
    is_isolated: bool = False  # No later check may use its processes.
    seconds: float = 180  # Several times what it should take, with the start of its processes.


class Row(NamedTuple):
    check: Check
    finding: Finding
    seconds: float


def run_checks(checks: Iterable[Check], job: Job, deadline: float) -> Iterator[Row]:
    """Each row as soon as it is known. A failure may spoil the device, so it ends its processes."""
    runner, last = _Runner(job, deadline), time.monotonic()
    try:
        for check in checks:
            for finding in runner.run(check):
                yield Row(check, finding, time.monotonic() - last)
                last = time.monotonic()
    finally:
        runner.close()


class _Runner:
    def __init__(self, job: Job, deadline: float) -> None:
        self._job, self._deadline = job, deadline
        self._processes: Processes | None = None
        self._layout: Layout | None = None  # Set once the processes have joined.

    def run(self, check: Check) -> Iterator[Finding]:
        if time.monotonic() >= self._deadline:
            yield Finding(UNFINISHED, "no time was left to start it")
            return
        deadline, layout = min(self._deadline, time.monotonic() + check.seconds), check.layout
        try:
            if layout != self._layout:
                self._start(layout, deadline)
            yield from self._processes.run(check.run, [self._job] * layout.size, deadline)
        except (RankError, TimeoutError) as error:
            yield self._judge(check, error)
        if check.is_isolated:
            self.close()

    def close(self) -> str:
        processes, self._processes, self._layout = self._processes, None, None
        return processes.close() if processes else ""

    def _start(self, layout: Layout, deadline: float) -> None:
        self.close()
        folder = Path(tempfile.mkdtemp(dir=self._job.folder))
        self._processes = Processes(layout.size, folder)
        places = [Place(rank, layout.size, f"file://{folder}/store") for rank in range(layout.size)]
        list(self._processes.run(layout.join, places, deadline))
        self._layout = layout

    def _judge(self, check: Check, error: RankError | TimeoutError) -> Finding:
        is_out_of_time, has_started = time.monotonic() >= self._deadline, self._layout is not None
        is_supported, output = check.layout.is_supported, self.close()
        is_timeout = isinstance(error, TimeoutError)
        reason = f"not done after {check.seconds:g} s" if is_timeout else error.summary
        if is_timeout and is_out_of_time:
            result, reason = UNFINISHED, "the time for all checks ran out"
        elif not is_supported and not has_started:
            result, reason = SKIPPED, f"it did not start: {reason}"
        elif is_timeout:  # A deadlock is a wrong result.
            result = UNFINISHED if check.is_figure or not is_supported else FAILED
        elif check.is_peer or (not is_supported and "DistBackendError" in error.kinds):
            result = SKIPPED
        elif (
            check.is_figure and "OutOfMemoryError" in output
        ):  # Maybe in a process that it started.
            result, reason = SKIPPED, "it does not fit this device"
        else:
            result = FAILED
        return Finding(result, reason, output=output)
