"""All-gathering small Python objects on the host, and naming the rank that does not join."""

import os
import pickle
import select
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zerocore.comm.world import Ranks, get_timeout
from zerocore.errors import RankLostError

# Small enough that a write to a pipe is atomic and never blocks.
FRAME_BYTES = 512
_LENGTH = struct.Struct("<I")
_BODY_BYTES = FRAME_BYTES - _LENGTH.size
# A rank that has waited this long says so in the store, which tells it apart from a late one.
_ROLL_CALL = timedelta(seconds=0.5)


class NoAnswerError(Exception):
    """An exchange failed. `ranks` did not take part; it is empty if they cannot be told."""

    def __init__(self, ranks: Sequence[int], timed_out: bool) -> None:
        super().__init__(ranks, timed_out)
        self.ranks = sorted(ranks)
        self.timed_out = timed_out


class Pipes:
    """Frames between ranks of one host. A pipe wakes its reader at once, and closes on death."""

    def __init__(self, incoming: Mapping[int, int], outgoing: Mapping[int, int]) -> None:
        self._sender_of = {descriptor: rank for rank, descriptor in incoming.items()}
        self._outgoing = list(outgoing.values())

    def exchange(self, frame: bytes, timeout: float) -> dict[int, bytes]:
        """Send `frame` to every peer, and return the peers' frames by rank."""
        for descriptor in self._outgoing:
            with suppress(BrokenPipeError):  # The read below names the rank.
                os.write(descriptor, frame)

        deadline = time.monotonic() + timeout
        frames: dict[int, bytes] = {}
        poller = select.poll()
        for descriptor in self._sender_of:
            poller.register(descriptor, select.POLLIN)
        while len(frames) < len(self._sender_of):
            ready = poller.poll(max(0.0, deadline - time.monotonic()) * 1000)
            if not ready:
                raise NoAnswerError(list(set(self._sender_of.values()) - set(frames)), True)
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                frames[self._sender_of[descriptor]] = os.read(descriptor, FRAME_BYTES)
            if closed := [rank for rank, received in frames.items() if not received]:
                raise NoAnswerError(closed, False)
        return frames


class Channel:
    """Carries objects among `ranks`, over a gloo group or, once `pipes` is set, over those.

    A single rank needs no group. `store` must be this channel's alone.
    """

    def __init__(self, ranks: Ranks, group: Any = None, store: dist.Store | None = None) -> None:
        self.ranks = ranks
        self.rank = dist.get_rank()
        self.pipes: Pipes | None = None
        self.failure: str | None = None  # Once a rank is lost, every later call raises this.
        self.rounds = 0
        self._group = group
        self._store = dist.PrefixStore("zerocore/waiting", store or dist.HashStore())
        self._last_calls = dict.fromkeys(ranks, "initialize")

    @classmethod
    def outside_torch_distributed(cls, ranks: Ranks, name: str) -> "Channel":
        """A channel that outlives `destroy_process_group`. Its ranks pass one unused `name`."""
        if len(ranks) == 1:
            return cls(ranks)
        store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        group = dist.ProcessGroupGloo(
            store, ranks.index(dist.get_rank()), len(ranks), get_timeout()
        )
        return cls(ranks, group, store)

    def all_gather_object(
        self, call: str, value: Any, timeout: float | None = None
    ) -> dict[int, Any]:
        """Each rank's value. `call` is what this rank is doing, in the user's words."""
        if self._group is None:
            return {self.rank: value}
        if self.failure is not None:
            raise RankLostError(self.failure)
        try:
            received = self.exchange(pickle.dumps((call, value)), timeout)
        except NoAnswerError as error:
            self.failure = self._describe_loss(call, error)
            raise RankLostError(self.failure) from error.__cause__
        except KeyboardInterrupt:
            self.failure = f"Rank {self.rank} was interrupted in {call}. Restart the job."
            raise
        values = {}
        for rank, data in zip(self.ranks, received, strict=True):
            self._last_calls[rank], values[rank] = pickle.loads(data)
        return values

    def exchange(self, message: bytes, timeout: float | None = None) -> list[bytes]:
        """Everyone's bytes, in the order of `ranks`. Raises NoAnswerError."""
        self.rounds += 1
        timeout = timeout or get_timeout().total_seconds()
        frame = _LENGTH.pack(len(message)) + message[:_BODY_BYTES].ljust(_BODY_BYTES)
        if self.pipes is None:
            frames = self._all_gather(frame, timeout)
        else:
            by_rank = self.pipes.exchange(frame, timeout)
            frames = [by_rank.get(rank, frame) for rank in self.ranks]

        lengths = [_LENGTH.unpack_from(frame)[0] for frame in frames]
        if max(lengths) <= _BODY_BYTES:
            bodies = [frame[_LENGTH.size :] for frame in frames]
        else:
            bodies = self._all_gather(message.ljust(max(lengths)), timeout)
        return [body[:length] for body, length in zip(bodies, lengths, strict=True)]

    def _all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        everyone = torch.empty(len(self.ranks), len(data), dtype=torch.uint8, device="cpu")
        # The group's own method, since this wait's limit may differ from the group's.
        work = self._group.allgather(list(everyone), mine, timedelta(seconds=timeout))
        started = time.monotonic()
        try:
            with suppress(RuntimeError):  # A real failure is raised again by the second wait.
                work.wait(_ROLL_CALL)
            if not work.is_completed():
                self._answer_roll_call()
            work.wait()
        except RuntimeError as error:
            timed_out = time.monotonic() - started >= timeout
            raise NoAnswerError(self._absent_ranks(), timed_out) from error
        return [row.tobytes() for row in everyone.numpy()]

    def _answer_roll_call(self) -> None:
        self._store.set(str(self.rank), str(self.rounds))

    def _absent_ranks(self) -> list[int]:
        try:
            self._answer_roll_call()
            time.sleep(3 * _ROLL_CALL.total_seconds())
            return [
                rank
                for rank in self.ranks
                if not self._store.check([str(rank)])
                or int(self._store.get(str(rank))) < self.rounds
            ]
        except RuntimeError:  # The store has gone with the process that held it.
            return []

    def _describe_loss(self, call: str, error: NoAnswerError) -> str:
        absent = " and ".join(
            f"rank {rank} (last known call: {self._last_calls[rank]})" for rank in error.ranks
        )
        here = f"Rank {self.rank} is in {call}, but"
        if error.timed_out:
            return (
                f"{here} {absent or 'a peer'} did not join within "
                f"{get_timeout().total_seconds():g} s. A late rank is slow, stuck, or inside a "
                "collective of the script's own that this rank never reached. If it is only slow, "
                "raise zerocore.init_distributed(timeout=...)."
            )
        if not absent:
            return f"{here} its peers have exited or given up waiting for it. See their output."
        return (
            f"{here} {absent} has exited. If it did not fail, it made fewer calls than this "
            "rank: give all ranks the same number of batches, and save on all of them."
        )
