"""When a bucket's gradients leave `.grad`. Pure, so that the memory planner drives it too."""

from collections.abc import Iterable

from zerocore.zero.plan import BucketPlan

# Gradients that wait for the rest of their bucket may fill this many of the largest bucket.
_MOST_WAITING_BUCKETS = 3
#: With offload, this many buckets keep their gradients on the device while they are copied.
MOST_DOWNLOADS = 2


class ReducePolicy:
    """Counts the gradients that have arrived in each bucket."""

    def __init__(self, plans: Iterable[BucketPlan]) -> None:
        self._most_waiting = _MOST_WAITING_BUCKETS * max((p.numel for p in plans), default=0)
        self._arrived: dict[BucketPlan, set[int]] = {}
        self._numels: dict[BucketPlan, int] = {}

    def arrive(self, plan: BucketPlan, index: int) -> BucketPlan | None:
        """Note a gradient. Returns the bucket to `take` now, if there is one."""
        arrived = self._arrived.setdefault(plan, set())
        if index not in arrived:
            arrived.add(index)
            self._numels[plan] = self._numels.get(plan, 0) + len(plan.spans[index])
        if len(arrived) == len(plan.infos):
            return plan
        if sum(self._numels.values()) <= self._most_waiting:
            return None
        # Their other parameters are probably unused, and must not keep these in memory.
        return max(
            (each for each in self._numels if each is not plan), key=self._numels.__getitem__
        )

    def has_arrivals(self, plan: BucketPlan) -> bool:
        """Whether a gradient waits in this bucket."""
        return plan in self._arrived

    def take(self, plan: BucketPlan) -> set[int]:
        """The gradients that have arrived in a bucket, which no longer wait."""
        self._numels.pop(plan, None)
        return self._arrived.pop(plan, set())
