"""All-gathering small values on the host, and naming the rank that does not join.

Every rank sends one short frame, with a digest of its message. Where all digests are equal, as in
a steady step, each rank knows all messages, and Python has done nothing for each rank.
"""

import os
import re
import select
import struct
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from zerocore.comm.encoding import decode, encode
from zerocore.comm.world import Ranks, get_timeout, new_bare_gloo_group
from zerocore.errors import RankLostError, UsageError

_HEADER = struct.Struct("<dIQ")  # A number, then the message's length and digest.
_LENGTH = struct.Struct("<Q")  # Precedes data that goes to one rank.
_NUMBER_BYTES, _LENGTH_BYTES = slice(0, 8), slice(8, 12)
# A few ranks send short messages along. The frame is small enough that a write to a pipe is atomic
# and never blocks. Many ranks send only the header, which keeps their frames to a few packets.
_FRAME_BYTES, _FEW_RANKS = 512, 16
# A rank that has waited this long says so in the store, which tells it apart from a late one.
_ROLL_CALL_SECONDS = 0.5

# How gloo says that a peer has gone, and that it is late.
_LOST, _LATE = re.compile(r"[Cc]onnection|Broken pipe|pair closure"), re.compile(r"Timed out")

_Wait = Callable[[Any], object]


class NoAnswerError(Exception):
    """An exchange failed. `ranks` did not take part; it is empty if they cannot be told."""

    def __init__(self, ranks: Sequence[int], timed_out: bool) -> None:
        super().__init__(ranks, timed_out)
        self.ranks = sorted(ranks)
        self.timed_out = timed_out


class Received(NamedTuple):
    """What an exchange brings."""

    values: list[tuple[Ranks, Any]]  # Each distinct one with its ranks, in the order of ranks.
    numbers: Sequence[float]  # Each rank's.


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
                frames[self._sender_of[descriptor]] = os.read(descriptor, len(frame))
            if closed := [rank for rank, received in frames.items() if not received]:
                raise NoAnswerError(closed, False)
        return frames


class Channel:
    """Carries values among `ranks`, over a gloo group or, once `pipes` is set, over those.

    A single rank needs no group. `store` must be this channel's alone.
    """

    def __init__(self, ranks: Ranks, group: Any = None, store: dist.Store | None = None) -> None:
        self.ranks = ranks
        self.rank = dist.get_rank()
        self.pipes: Pipes | None = None
        self.failure: str | None = None  # Once a rank is lost, every later call raises this.
        self.rounds = 0
        self._pid = os.getpid()
        self._group, self._index = group, ranks.index(self.rank)
        self._room = _FRAME_BYTES - _HEADER.size if len(ranks) <= _FEW_RANKS else 0
        self.store = dist.PrefixStore("zerocore/waiting", store or dist.HashStore())
        self._last_calls: list[tuple[Ranks, str]] = [(ranks, "initialize")]
        self._waiting_in: int | None = None  # The round, while this rank is inside gloo.
        if group is not None and len(ranks) > 1:
            watch = {"args": (weakref.ref(self),), "name": "zerocore-roll-call", "daemon": True}
            threading.Thread(target=_answer_while_waiting, **watch).start()  # type: ignore[arg-type]

    @classmethod
    def outside_torch_distributed(cls, ranks: Ranks, name: str) -> "Channel":
        """A channel that outlives `destroy_process_group`. Its ranks pass one unused `name`."""
        if len(ranks) == 1:
            return cls(ranks)
        store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        return cls(ranks, new_bare_gloo_group(store, ranks), store)

    def all_gather_object(self, call: str, value: Any) -> dict[int, Any]:
        """Each rank's value."""
        return by_rank(self.exchange(call, value).values)

    def all_gather_number(self, call: str, number: float) -> Sequence[float]:
        """Each rank's number."""
        return self.exchange(call, None, number).numbers

    def exchange(
        self, call: str, value: Any, number: float = 0.0, timeout: float | None = None
    ) -> Received:
        """One round. `call` is what this rank is doing, in the user's words."""
        if self._group is None:
            return Received([(self.ranks, value)], [number])
        if self.failure is not None:
            raise RankLostError(self.failure)
        self.check_process()
        self.rounds += 1
        mine = encode([call, value])
        with self._naming_lost_ranks(call):
            messages, numbers = self._exchange(
                mine, number, timeout or get_timeout().total_seconds()
            )
        decoded = [(r, (call, value) if data == mine else decode(data)) for r, data in messages]
        self._last_calls = [(ranks, their_call) for ranks, (their_call, _) in decoded]
        return Received([(ranks, their_value) for ranks, (_, their_value) in decoded], numbers)

    def check_process(self) -> None:
        """Refuse a forked child, whose messages the peers would take for its parent's."""
        if os.getpid() != self._pid:
            raise UsageError(
                "A forked process, such as a loader's worker, cannot reach the other ranks, as the "
                "engine's calls and stage 3's weights need to. Do that in the rank's own process."
            )

    def gather(self, call: str, data: bytes, receivers: Sequence[int]) -> bytes:
        """All ranks' data end to end, on the ranks at these indices. It serves no peer.

        It goes up a binomial tree to the first of them, and down another to the rest.
        """
        if self._group is None or not receivers:
            return data if receivers else b""
        size, root = len(self.ranks), receivers[0]
        self.rounds += 1  # A roll call takes this for the next round, where the quick ranks wait.
        with self._naming_lost_ranks(call), self._in_gloo(get_timeout().total_seconds()) as wait:
            parent, children = _place_in_tree((self._index - root) % size, size)
            parts = [self._receive((root + child) % size, wait) for child in children]
            data = b"".join([data, *parts])
            if parent is not None:
                self._send(data, (root + parent) % size, wait)
            if is_receiver := self._index in receivers:
                parent, children = _place_in_tree(receivers.index(self._index), len(receivers))
                if parent is not None:
                    data = self._receive(receivers[parent], wait)
                for child in reversed(children):
                    self._send(data, receivers[child], wait)
        self.rounds -= 1
        return data if is_receiver else b""

    def raise_if_rank_lost(self, error: RuntimeError) -> None:
        """Name the rank, if a collective has failed for want of one. In a replay no round does."""
        timed_out = bool(_LATE.search(str(error)))
        if self.failure is None and (timed_out or _LOST.search(str(error))):
            self.rounds += 1  # The ranks that are still there answer from here, or from that round.
            call = by_rank(self._last_calls)[self.rank]
            self.failure = self._describe_loss(
                call, NoAnswerError(*self._hold_roll_call(timed_out))
            )
        if self.failure is not None:
            raise RankLostError(self.failure) from error

    def _exchange(
        self, message: bytes, number: float, timeout: float
    ) -> tuple[list[tuple[Ranks, bytes]], list[float]]:
        header = _HEADER.pack(number, len(message), xxhash.xxh3_64_intdigest(message))
        frame = header + message[: self._room].ljust(self._room)
        if self.pipes is None:
            frames = self._all_gather(frame, timeout)
        else:
            theirs = self.pipes.exchange(frame, timeout)
            joined = b"".join(theirs.get(rank, frame) for rank in self.ranks)
            frames = np.frombuffer(joined, np.uint8).reshape(len(self.ranks), -1)

        numbers = np.frombuffer(frames[:, _NUMBER_BYTES].tobytes(), "<f8").tolist()
        digests = slice(_LENGTH_BYTES.start, _HEADER.size)
        if frames[:, digests].tobytes() == header[digests] * len(self.ranks):
            return [(self.ranks, message)], numbers
        lengths = np.frombuffer(frames[:, _LENGTH_BYTES].tobytes(), "<u4").tolist()
        bodies = frames[:, _HEADER.size :]
        if max(lengths) > self._room:
            bodies = self._all_gather(message.ljust(max(lengths)), timeout)
        senders = defaultdict(list)
        for rank, body, length in zip(self.ranks, bodies, lengths, strict=True):
            senders[body[:length].tobytes()].append(rank)
        return [(tuple(ranks), data) for data, ranks in senders.items()], numbers

    def _all_gather(self, data: bytes, timeout: float) -> np.ndarray:
        """A row for each rank, by Bruck's algorithm: log2(ranks) hops, where gloo's takes ranks."""
        size, index = len(self.ranks), self._index
        rows = np.empty((size, len(data)), np.uint8)  # Row k is for the k-th rank after this one.
        rows[0] = np.frombuffer(data, np.uint8)
        with self._in_gloo(timeout) as wait:
            for known in (2**hop for hop in range((size - 1).bit_length())):
                count = min(known, size - known)
                incoming, outgoing = map(torch.from_numpy, (rows[known:][:count], rows[:count]))
                receiving = self._group.recv([incoming], (index + known) % size, 0)
                for work in (self._group.send([outgoing], (index - known) % size, 0), receiving):
                    wait(work)
        return np.concatenate([rows[size - index :], rows[: size - index]])

    def _send(self, data: bytes, index: int, wait: _Wait) -> None:
        for part in filter(None, (_LENGTH.pack(len(data)), data)):
            wait(self._group.send([torch.frombuffer(bytearray(part), dtype=torch.uint8)], index, 1))

    def _receive(self, index: int, wait: _Wait) -> bytes:
        def read(length: int) -> bytes:
            buffer = np.empty(length, np.uint8)
            if length:
                wait(self._group.recv([torch.from_numpy(buffer)], index, 1))
            return buffer.tobytes()

        return read(*_LENGTH.unpack(read(_LENGTH.size)))

    @contextmanager
    def _naming_lost_ranks(self, call: str) -> Iterator[None]:
        try:
            yield
        except NoAnswerError as error:
            self.failure = self._describe_loss(call, error)
            raise RankLostError(self.failure) from error.__cause__
        except KeyboardInterrupt:
            self.failure = f"Rank {self.rank} was interrupted in {call}. Restart the job."
            raise

    @contextmanager
    def _in_gloo(self, timeout: float) -> Iterator[_Wait]:
        """A block whose waits share one deadline, and lead to a roll call if they fail."""
        started, self._waiting_in = time.monotonic(), self.rounds
        try:
            yield lambda work: work.wait(
                timedelta(seconds=max(started + timeout - time.monotonic(), 0.01))
            )
        except RuntimeError as error:
            timed_out = time.monotonic() - started >= 0.99 * timeout
            raise NoAnswerError(*self._hold_roll_call(timed_out)) from error
        finally:
            self._waiting_in = None

    def _answer_roll_call(self) -> None:
        self.store.set(str(self.rank), str(self.rounds))

    def _hold_roll_call(self, timed_out: bool) -> tuple[list[int], bool]:
        """The ranks that are not in this round, and whether some rank has run out of time."""
        store = self.store
        try:
            self._answer_roll_call()
            if timed_out:  # That closed its connections, which its peers see as an exit.
                store.set("timed out", "")
            time.sleep(3 * _ROLL_CALL_SECONDS)
            absent = [
                rank
                for rank in self.ranks
                if not store.check([str(rank)]) or int(store.get(str(rank))) < self.rounds
            ]
            return absent, timed_out or (bool(absent) and store.check(["timed out"]))
        except RuntimeError:  # The store has gone with the process that held it.
            return [], timed_out

    def _describe_loss(self, call: str, error: NoAnswerError) -> str:
        last_calls = by_rank(self._last_calls)
        absent = " and ".join(
            f"rank {rank} (last known call: {last_calls[rank]})" for rank in error.ranks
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


def by_rank(values: Sequence[tuple[Ranks, Any]]) -> dict[int, Any]:
    """`Received.values`, with an item for each rank, in the order of ranks."""
    if len(values) == 1:
        return dict.fromkeys(*values[0])
    return dict(sorted((rank, value) for ranks, value in values for rank in ranks))


def _place_in_tree(node: int, size: int) -> tuple[int | None, list[int]]:
    """Its parent and children in a binomial tree under 0. A round's hops join the same pairs."""
    reach = node & -node or size
    steps = (2**hop for hop in range((min(reach, size - node) - 1).bit_length()))
    return node - reach if node else None, [node + step for step in steps]


def _answer_while_waiting(reference: weakref.ref[Channel]) -> None:
    """A thread's work, since a wait in gloo cannot be interrupted without closing the group."""
    seen = answered = None
    while (channel := reference()) is not None and channel.failure is None:
        waiting_in = channel._waiting_in
        if waiting_in is not None and waiting_in == seen != answered:
            answered = waiting_in
            with suppress(RuntimeError):  # The store has gone.
                channel._answer_roll_call()
        seen, channel = waiting_in, None
        time.sleep(_ROLL_CALL_SECONDS)
