"""The report, in Markdown."""

import platform
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

from benchmarks.gpu_check.findings import Job
from benchmarks.gpu_check.running import Check, Row
from zerocore import get_accelerator

SIMULATION = (
    "A simulated rank is a simulation, not a cluster: one process on torch's fake process group, "
    "in which a copy on the device stands for each collective, and an echo for each host round. "
    "Its time includes no network and no waiting for peers, and its memory none of NCCL's buffers."
)


def heading(job: Job) -> str:
    accelerator = get_accelerator()
    versions = {"Python": platform.python_version(), "torch": version("torch")}
    if accelerator.name != "cpu":
        versions |= {"Triton": version("triton"), **accelerator.library_versions()}
    title = "Rehearsal of the GPU check" if job.is_small else "GPU check"
    return (
        f"# {title}\n\n{job.gpus} x {accelerator.device_model()}, with "
        f"{accelerator.usable_cores()} host cores. "
        f"{', '.join(f'{name} {number}' for name, number in versions.items())}."
        f"{' At these sizes the figures mean nothing.' * job.is_small}"
    )


def table_row(row: Row) -> str:
    detail = row.finding.detail.replace("|", "/")
    return f"| {_title(row)} | {row.finding.result} | {detail} | {row.seconds:.0f} |"


def output_section(row: Row) -> str:
    return f"\n## Output of {_title(row)}\n\n```\n{row.finding.output}\n```"


def tally(rows: Sequence[Row]) -> str:
    counts = Counter(row.finding.result for row in rows)
    listed = ", ".join(f"{count} {result}" for result, count in counts.items()) or "Nothing"
    return f"{listed}, in {sum(row.seconds for row in rows):.0f} s."


def report(head: str, checks: Sequence[Check], rows: Sequence[Row]) -> str:
    """It is whole after any number of rows, in case the run is stopped from outside."""
    lines = [
        head,
        "",
        tally(rows),
        "",
        "| Check | Result | Detail | Seconds |",
        "|---|---|---|--:|",
    ]
    lines += map(table_row, rows)
    reported = {row.check.title for row in rows}
    if pending := [check.title for check in checks if check.title not in reported]:
        lines += ["", f"Not reached: {'; '.join(pending)}."]
    if any(check.name == "simulated-rank" for check in checks):
        lines += ["", SIMULATION]
    lines += [output_section(row) for row in rows if row.finding.output]
    return "\n".join(lines) + "\n"


def _title(row: Row) -> str:
    return ": ".join(filter(None, [row.check.title, row.finding.part]))
