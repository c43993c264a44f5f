"""The host-side channel: every rank hands in one message and receives everyone's."""

import os
import select
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from zerocore.comm.world import get_timeout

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
    """Exchanges messages among `ranks`, over gloo or, once `pipes` is set, over those."""

    def __init__(self, ranks: tuple[int, ...], group: dist.ProcessGroup) -> None:
        self.ranks = ranks
        self.pipes: Pipes | None = None
        self._group = group
        self._rank = dist.get_rank()
        self._store = dist.PrefixStore("zerocore/waiting", group.get_group_store())
        self.rounds = 0

    def exchange(self, message: bytes, timeout: float | None = None) -> list[bytes]:
        """Everyone's message, in the order of `ranks`. Raises NoAnswerError."""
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
        self._store.set(str(self._rank), str(self.rounds))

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
