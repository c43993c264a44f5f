"""Serving the peers while this rank's script is busy elsewhere.

Note [Responder]
----------------
Reading a peer's weights or gradients needs a round, and a rank that sits in a collective of the
script's own plays none. So a rank that has waited for a while puts the round's number into
torch.distributed's store, and a thread on each rank that stays away plays that one round.

Such a round heeds only the *servable* messages, which read and change nothing, so no result
depends on the timing. It never begins a replay, which could outlast the script's absence.

The engine writes to shards, and launches collectives without a round, only between a barrier and
the end of the call that made it. The thread keeps out of that stretch.

A rank whose script is blocked in a collective of the whole job says so in the store. One that has
not joined that collective, and waits for a round that cannot be served, would wait for ever. So it
calls for the threads too, and raises.
"""

import time

import torch.distributed as dist

from zerocore import stack
from zerocore.comm import stalls
from zerocore.comm.encoding import decode, encode
from zerocore.comm.order import Order
from zerocore.comm.world import collectives_launched
from zerocore.errors import RankLostError
from zerocore.log import logger

_BLOCKED = "blocked"
# The thread's least pause in seconds, and the most requests a second that the store then gets.
_IDLE, _ALERT = (0.25, 1_000), (0.002, 10_000)
_ALERT_SECONDS = 2.0  # After it was last needed, since the peer's next round is near.


class Responder:
    """The work of the thread of Note [Responder], for one order."""

    def __init__(self, order: Order) -> None:
        self._order, self._store = order, order.channel.store
        self._rounds, self._since = -1, 0.0
        self._alert_until = 0.0
        self._blocked = stalls.Standstill()

    def poll(self) -> float:
        """Ask for the peers' threads, or serve a peer. Returns the seconds until the next call."""
        order, now = self._order, time.monotonic()
        rounds, is_alert = order.channel.rounds, now < self._alert_until
        if rounds != self._rounds:
            self._rounds, self._since = rounds, now
        if order.waits_with is not None:
            self._call_for_peers(now - self._since)
        elif is_alert or now > self._since:
            self._serve(now - self._since)
        least, most_requests = _ALERT if time.monotonic() < self._alert_until else _IDLE
        return max(least, len(order.ranks) / most_requests)

    def _call_for_peers(self, waited: float) -> None:
        message = self._order.waits_with
        if message is not None and message.is_servable:
            if waited >= message.patience:
                self._order.call_for_peers(self._rounds)
        elif waited >= stalls.STALL_SECONDS and self._store.check([_BLOCKED]):
            rounds, launched = decode(self._store.get(_BLOCKED))
            if rounds + 1 == self._rounds and launched > collectives_launched():
                self._order.call_for_peers(self._rounds)

    def _serve(self, idle: float) -> None:
        order, blocked_in = self._order, self._blocking_collective(idle)
        if blocked_in is not None:
            self._store.set(_BLOCKED, encode([self._rounds, collectives_launched()]).decode())
        if order.is_called_for(self._rounds + 1):
            try:
                if order.serve_while_away(self._rounds, blocked_in):
                    self._alert_until = time.monotonic() + _ALERT_SECONDS
            except RankLostError:
                raise
            except Exception as error:
                order.channel.failure = f"Rank {order.rank} could not serve a peer: {error}"
                logger.error(order.channel.failure)
                raise

    def _blocking_collective(self, idle: float) -> str | None:
        """The collective of the whole job that the script has long been in, if any."""
        frame = self._order.script_frame() if idle >= stalls.STALL_SECONDS / 2 else None
        call = stack.distributed_call(frame)
        if self._blocked.lasted(call is not None, call) < stalls.STALL_SECONDS / 4 or call is None:
            return None
        name, group = call.f_code.co_name, call.f_locals.get("group", "none is taken")
        if "send" in name or "recv" in name or group not in (None, dist.group.WORLD):
            return None
        return f"torch.distributed.{name}, at {stack.script_line(frame)}"
