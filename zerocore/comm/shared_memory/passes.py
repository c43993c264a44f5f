"""Keeping a script's writes to its shard apart from the peers' reads of it.

Note [Writes between passes]
----------------------------
Through a backend, a pass begins and ends with a round. So it sees each write that a peer made to
`ds_tensor` before its own pass, and none that the peer made after it. Ranks that read shards in
place play no such rounds. Instead each shows how far it has come, and only one that has lent its
shard waits for the others to come as far: before a write, and before it reads. A peer that is in
a round neither reads nor writes, and is not waited for.
"""

import select
import time
from collections.abc import Mapping

import numpy as np

from zerocore.comm.collectives import Passes
from zerocore.comm.order import Order
from zerocore.comm.world import get_timeout, name_ranks
from zerocore.errors import RankLostError

_POLL_MILLISECONDS = 1


class SharedPasses(Passes):
    """See Note [Writes between passes]."""

    def __init__(
        self, order: Order, positions: Mapping[int, np.ndarray], pipes: Mapping[int, int]
    ) -> None:
        """Each rank has an int64 in shared memory, and each peer a pipe for its rounds."""
        self._order, self._positions, self._pipes = order, positions, pipes
        self._position = 0  # The rounds played, then the passes begun and ended since.
        self._depth = 0
        self._round_of_write: int | None = None  # If there was one since the last pass began.

    def begin(self) -> None:
        self._order.channel.check_process()
        self._depth += 1
        if self._depth == 1:
            self._advance()
            if self._round_of_write == self._order.channel.rounds or self._order.kept.has_loans:
                self._wait_for_peers()
            self._round_of_write = None

    def end(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._advance()
            if self._order.kept.has_loans:  # The script can write at any time.
                self._wait_for_peers()

    def before_write(self) -> None:
        self._round_of_write = self._order.channel.rounds
        if self._position >> 32 == self._round_of_write:
            self._wait_for_peers()

    def _advance(self) -> None:
        self._position = max(self._position, self._order.channel.rounds << 32) + 1
        self._positions[self._order.rank][0] = self._position

    def _wait_for_peers(self) -> None:
        deadline, behind = time.monotonic() + get_timeout().total_seconds(), list(self._pipes)
        while behind := [rank for rank in behind if self._positions[rank][0] < self._position]:
            if time.monotonic() > deadline:
                raise RankLostError(
                    f"This rank has taken a ds_tensor, and {name_ranks(behind)} did not reach the "
                    "same forward pass. Run it on all ranks."
                )
            poller = select.poll()
            for rank in behind:
                poller.register(self._pipes[rank], select.POLLIN)
            in_round_or_gone = dict(poller.poll(_POLL_MILLISECONDS))
            behind = [rank for rank in behind if self._pipes[rank] not in in_round_or_gone]
