"""Ranks that go through the stages of a save or a load together, and fail together."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from zerocore.comm.coordinator import name_ranks
from zerocore.errors import CheckpointError, ZerocoreError

Result = TypeVar("Result")
_MOST_REASONS = 3


@dataclass(frozen=True)
class Team:
    """This rank, and a way to hear from all ranks."""

    call: str  # In the user's words.
    rank: int
    gather: Callable[[str, Any], dict[int, Any]]  # As `Topology.gather_everywhere`.

    @classmethod
    def alone(cls, call: str) -> "Team":
        """A process that belongs to no job."""
        return cls(call, 0, lambda _, payload: {0: payload})

    def share(self, stage: Callable[[], Result]) -> dict[int, Result]:
        """Each rank's result of `stage`. If it raises on any rank, this raises on all."""
        result = reason = cause = None
        try:
            result = stage()
        except Exception as error:
            kind = "" if isinstance(error, ZerocoreError) else f"{type(error).__name__}: "
            reason, cause = f"{kind}{error}", error
        outcomes = self.gather(self.call, (result, reason))

        ranks_with = defaultdict(list)
        for rank, (_, reason) in outcomes.items():
            if reason is not None:
                ranks_with[reason].append(rank)
        if ranks_with:
            lines = [
                f"{self.call} failed on {name_ranks(ranks)}: {reason}"
                if len(outcomes) > 1
                else reason
                for reason, ranks in ranks_with.items()
            ]
            raise CheckpointError("\n".join(lines[:_MOST_REASONS])) from cause
        return {rank: result for rank, (result, _) in outcomes.items()}

    def run(self, stage: Callable[[], Result]) -> Result:
        """As `share`, but the result stays on this rank."""
        results: list[Result] = []
        self.share(lambda: results.append(stage()))
        return results[0]
