"""Averaging gradient shards across the groups of `mics_shard_size` ranks.

Each group's shards hold the mean of its own ranks' gradients. Averaging those is linear and
changes nothing the second time, so it is done whenever the window's gradient is needed: once for
each update, unless the script looks earlier.
"""

from collections import deque
from collections.abc import Iterable

import torch

from zerocore.comm.collectives import Handle
from zerocore.zero.bucket import Bucket
from zerocore.zero.store import GRAD, Tier

_MOST_IN_FLIGHT = 2  # With offload each is a copy on the device.


def average_across_groups(buckets: Iterable[Bucket]) -> None:
    """All ranks call it, with no reduce-scatter in flight."""
    in_flight: deque[tuple[torch.Tensor, Handle[torch.Tensor]]] = deque()

    def finish(leave: int) -> None:
        while len(in_flight) > leave:
            shard, handle = in_flight.popleft()
            shard.copy_(handle.wait())

    with torch.no_grad(), torch.inference_mode(False):
        for bucket in buckets:
            if (peers := bucket.across_groups).size > 1 and bucket.grad_shard.used:
                shard = bucket.store[GRAD]
                own = shard
                if bucket.store.tier(GRAD) is not Tier.DEVICE:
                    own = torch.empty(len(shard), dtype=shard.dtype, device=peers.device).copy_(
                        shard
                    )
                in_flight.append((shard, peers.all_reduce(own.div_(peers.size))))
                finish(_MOST_IN_FLIGHT)
        finish(0)
