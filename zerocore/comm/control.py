"""Exchanging small objects across the dimensions of the mesh, and failing together."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from zerocore import errors
from zerocore.comm.channel import Channel
from zerocore.comm.encoding import decode, encode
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

    def sum_and_all(self, number: float, flag: bool) -> tuple[float, bool]:
        """The same, and in the same rounds whether `flag` is set on all ranks."""
        for dimension in self.dimensions:
            values, numbers = dimension.exchange(self.call, flag, number)
            number, flag = sum(numbers), all(theirs for _, theirs in values)
        return number, flag

    def barrier(self) -> None:
        """Wait until all ranks are here."""
        self.sum(0)

    def max(self, number: float) -> float:
        """The largest of the ranks' numbers."""
        for dimension in self.dimensions:
            number = max(dimension.all_gather_number(self.call, number))
        return number

    def random_hex(self) -> str:
        """Eight new random digits, the same on all ranks."""
        return f"{int(self.sum(secrets.randbits(32))) % 2**32:08x}"

    def gather(self, value: Any, receives: bool) -> dict[int, Any]:
        """The ranks' values but for None, in the order of ranks. Empty unless this one `receives`.

        The other ranks only pass bytes on, which is a few ranks' for most of them.
        """
        # In each dimension those ranks receive that have a receiver in the later ones.
        routes: list[tuple[Channel, list[int]]] = []
        is_needed = receives
        self.barrier()  # The first dimension serves its peers before the others wait.
        for dimension in reversed(self.dimensions):
            receivers = np.flatnonzero(dimension.all_gather_number(self.call, is_needed)).tolist()
            channel = dimension.channel if isinstance(dimension, Order) else dimension
            routes.append((channel, receivers))
            is_needed = bool(receivers)
        lines = b"" if value is None else encode([self.rank, value]) + b"\n"
        for channel, receivers in reversed(routes):
            lines = channel.gather(self.call, lines, receivers)
        return dict(sorted(map(decode, lines.splitlines()))) if receives else {}

    def run(self, work: Callable[[], Result]) -> Result:
        """This rank's result of `work`. If it raises on any rank, this raises on all."""
        cause = None
        try:
            result = work()
        except Exception as error:
            cause = error
        if self.sum(cause is not None):
            self._raise_failures(cause)
        return result

    def run_and_gather(self, work: Callable[[], Result]) -> dict[int, Result]:
        """As `run`, but with each rank's result, which `encode` must take and should be short."""
        return self.all_gather_object(self.run(work))

    def for_background_threads(self) -> "Control":
        """The same ranks on a channel of their own, since rounds belong to the training thread."""
        ranks, name = tuple(self.all_gather_object(None)), self.random_hex() + self.random_hex()
        channel = Channel.outside_torch_distributed(ranks, name)
        return replace(self, dimensions=[channel])

    def _raise_failures(self, cause: Exception | None) -> NoReturn:
        failure = None
        if isinstance(cause, ZerocoreError):
            failure = type(cause).__name__, str(cause)
        elif cause is not None:
            failure = "ZerocoreError", f"{type(cause).__name__}: {cause}"
        failures = self.all_gather_object(failure)
        if cause is not None and self.error is None:
            raise cause

        ranks_with = defaultdict(list)
        for rank, failure in failures.items():
            if failure is not None:
                ranks_with[failure].append(rank)
        lines = [
            f"{self.call} failed on {name_ranks(ranks)}: {reason}" if len(failures) > 1 else reason
            for (_, reason), ranks in ranks_with.items()
        ]
        kind = self.error or getattr(errors, next(iter(ranks_with))[0], ZerocoreError)
        raise kind("\n".join(lines[:_MOST_REASONS])) from cause
