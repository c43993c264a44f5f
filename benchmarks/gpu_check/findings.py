"""What a check is given, and what it reports."""

from typing import NamedTuple

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
MET, MISSED, NOT_JUDGED = "met", "MISSED", "not judged"


class Finding(NamedTuple):
    """A row of the report. A check that finds something wrong raises instead."""

    name: str
    result: str
    detail: str
    output: str = ""


class Job(NamedTuple):
    folder: str  # Temporary, and shared by the ranks.
    ranks: int
    is_small: bool

    def target(self, name: str, is_met: bool, figures: str) -> Finding:
        """At a rehearsal's sizes the figures mean nothing."""
        return Finding(name, NOT_JUDGED if self.is_small else MET if is_met else MISSED, figures)
