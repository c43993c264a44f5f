"""The stage 3 policy, on buckets that only note what is done to them."""

from zerocore.config import load_config
from zerocore.zero.stage3.policy import UnshardPolicy, prefetch_limits


class Noting:
    def __init__(self, name, log):
        self.name, self.log, self.is_unsharded, self.is_launched = name, log, False, False

    def unshard(self, backward):
        if not self.is_launched:
            self.is_launched = True
            self.log.append(f"+{self.name}")

    def wait_for_unshard(self):
        self.is_unsharded = True

    def reshard(self, keep):
        self.is_unsharded = self.is_launched = False


def second_forward(calls, **zero):
    """What is launched and computed. Each call is a unit's; a bucket's name starts with it."""
    log, policy = [], UnshardPolicy()
    buckets = {name: Noting(name, log) for call in calls for name in call}
    limits = prefetch_limits(load_config({"zero_optimization": zero}), [10])
    for name, bucket in buckets.items():
        policy.add(bucket, name[0], 10, limits)
    for _ in range(2):
        log.clear()
        for call in calls:
            policy.enter(call[0][0])
            for name in call:
                policy.use(buckets[name], backward=False)
            log.append(call[0][0].upper())
            policy.leave()
        policy.end_pass()
        assert not any(bucket.is_launched for bucket in buckets.values())
    return " ".join(log)


BLOCKS = [["a1", "a2"], ["b1", "b2", "b3"], ["c1"]]


def test_the_next_unit_is_prefetched_whole_even_on_a_small_budget():
    launched = second_forward(BLOCKS, stage3_prefetch_bucket_size=1)
    assert launched == "+a1 +a2 +b1 +b2 +b3 A +c1 B C"


def test_the_limits_hold():
    assert second_forward(BLOCKS, stage3_prefetch_bucket_size=0) == "+a1 +a2 A +b1 +b2 +b3 B +c1 C"
    launched = second_forward(BLOCKS, stage3_prefetch_bucket_size=1, stage3_max_live_parameters=20)
    assert launched == "+a1 +a2 +b1 A +b2 +b3 +c1 B C"


def test_a_tied_weight_at_the_end_prefetches_nothing():
    launched = second_forward([["e"], ["a"], ["b"], ["e"]], stage3_prefetch_bucket_size=1)
    assert launched == "+e +a E +b A +e B E"
