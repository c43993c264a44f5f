"""Exchanging small objects across the dimensions of the mesh, and failing together."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from zerocore import errors
from zerocore.comm.channel import Channel
from zerocore.comm.order import Order
from zerocore.comm.world import name_ranks
from zerocore.errors import ZerocoreError

Result = TypeVar("Result")
_MOST_REASONS = 3


@dataclass(frozen=True)
class Control:
    """The ranks that make one call together. All of them call each method.

    Objects cross one dimension after the other, so a rank serves the collectives of its first
    dimension before it waits for the rest. With no dimension the process is alone, as rank 0.
    """

    call: str  # In the user's words.
    dimensions: Sequence[Order | Channel] = ()
    error: type[ZerocoreError] | None = None  # What `run` raises. None: what was raised.

    @property
    def rank(self) -> int:
        """This process's global rank."""
        return self.dimensions[0].rank if self.dimensions else 0

    def all_gather_object(self, value: Any) -> dict[int, Any]:
        """Each rank's value, in the order of ranks."""
        if not self.dimensions:
            return {self.rank: value}
        values = self.dimensions[0].all_gather_object(self.call, value)
        for dimension in self.dimensions[1:]:
            rows = dimension.all_gather_object(self.call, values).values()
            values = dict(sorted(item for row in rows for item in row.items()))
        return values

    def sum(self, number: float) -> float:
        """The sum of the ranks' numbers, with the same bits on all."""
        for dimension in self.dimensions:
            number = sum(dimension.all_gather_number(self.call, number))
        return number

    def barrier(self) -> None:
        """Wait until all ranks are here."""
        self.sum(0)

    def run(self, work: Callable[[], Result]) -> Result:
        """This rank's result of `work`. If it raises on any rank, this raises on all."""
        results: list[Result] = []
        self.run_and_gather(lambda: results.append(work()))
        return results[0]

    def run_and_gather(self, work: Callable[[], Result]) -> dict[int, Result]:
        """As `run`, but with each rank's result, which `encode` must take."""
        result = failure = cause = None
        try:
            result = work()
        except Exception as error:
            if isinstance(error, ZerocoreError):
                failure = type(error).__name__, str(error)
            else:
                failure = "ZerocoreError", f"{type(error).__name__}: {error}"
            cause = error
        outcomes = self.all_gather_object((result, failure))

        ranks_with = defaultdict(list)
        for rank, (_, failure) in outcomes.items():
            if failure is not None:
                ranks_with[failure].append(rank)
        if not ranks_with:
            return {rank: result for rank, (result, _) in outcomes.items()}
        if cause is not None and self.error is None:
            raise cause
        lines = [
            f"{self.call} failed on {name_ranks(ranks)}: {reason}" if len(outcomes) > 1 else reason
            for (_, reason), ranks in ranks_with.items()
        ]
        kind = self.error or getattr(errors, next(iter(ranks_with))[0], ZerocoreError)
        raise kind("\n".join(lines[:_MOST_REASONS])) from cause

    def for_background_threads(self) -> "Control":
        """The same ranks on a channel of their own, since rounds belong to the training thread."""
        names = self.all_gather_object(secrets.token_hex())
        channel = Channel.outside_torch_distributed(tuple(names), min(names.values()))
        return replace(self, dimensions=[channel])
