"""What a check is given, and what it reports."""

from typing import NamedTuple

PASSED, MEASURED, FAILED = "passed", "measured", "FAILED"
SKIPPED, UNFINISHED = "skipped", "unfinished"


class Finding(NamedTuple):
    """A row of the report. A check that finds something wrong raises instead."""

    result: str
    detail: str
    part: str = ""  # Tells the rows of one check apart.
    output: str = ""


class Job(NamedTuple):
    folder: str  # Temporary, and shared by the ranks.
    gpus: int  # In a rehearsal, how many the CPU stands in for.
    is_small: bool
