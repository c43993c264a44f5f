"""Fetching the pending updates from the ranks that have them, whether all ranks ask or only one.

Note [Pending updates]
----------------------
The weights lack the result that has not landed and the open window, and each rank has both only
for its own shard. Landing them for a reader would change the run. So a reader asks a question for
each bucket (see Note [Responder]), and every rank works out on copies what `flush` would do to its
shard. That reads only the host's buffers. Unless all ranks ask, the answers also travel on the
host, since a peer's device may be waiting for the asker, or its process groups be destroyed.

A script often ends on all ranks but one, which goes on to save the model. A rank that exits first
therefore waits a little for the others, and then leaves its updates with the first that still runs.
"""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm.order import Order
from zerocore.errors import RankLostError, UsageError
from zerocore.log import warn_once
from zerocore.op_builder import AdamSettings
from zerocore.zero.bucket import Bucket, BucketKey
from zerocore.zero.params import Fragment

CALL = "state_dict"
_EXIT_PATIENCE_SECONDS, _RETRY_SECONDS = 5.0, 0.05

Settings = tuple[AdamSettings, ...]
#: Two rows: this rank's shard of the bucket before and after a flush. None if an update has failed.
Preview = Callable[[Bucket, Settings], torch.Tensor | None]


class _Question(NamedTuple):
    """Of several, the least is answered first, so that ranks which lag catch up."""

    is_exit: bool
    bucket: tuple[int, ...] = ()  # Its key.
    size: int = 0  # How many ranks must ask for the answers to travel between the devices.
    is_overdue: bool = False  # Whether the rank that exits has waited long enough.
    settings: tuple[tuple[Any, ...], ...] = ()  # The asker's, since a peer's scheduler may lag.


@dataclass
class _Answer:
    rows: torch.Tensor  # The whole bucket before and after a flush.
    settings: Settings | None  # None if the peers have left it, and it is kept for good.
    unread: set[Fragment]


class PendingUpdates:
    """One rank's end of the questions; see Note [Pending updates]."""

    def __init__(
        self,
        order: Order,
        buckets: Sequence[Bucket],
        preview: Preview,
        settings: Callable[[], Settings],
        has_any: Callable[[], bool],
    ) -> None:
        self._order, self._buckets = order, {bucket.key: bucket for bucket in buckets}
        self._preview, self._settings, self._has_any = preview, settings, has_any
        self._answers: dict[Bucket, _Answer] = {}
        self._asked: _Question | None = None  # Until it has been answered.
        self._is_exiting = self._have_parted = False
        self._task = f"pending updates {order.next_serial()}"
        order.register_question(self._task, self._answer)
        reference, pid = weakref.ref(self), os.getpid()

        def at_exit() -> None:
            has_crashed = hasattr(sys, "last_value")
            if (alive := reference()) and os.getpid() == pid and not has_crashed:
                alive._exit()

        atexit.register(at_exit)

    def fetch(self, fragment: Fragment) -> torch.Tensor | None:
        """Two rows: the parameter's flat form before and after a flush. They agree where selected.

        None, after a warning, if some rank cannot answer: the weights are still worth saving.
        """
        bucket, settings = fragment.bucket, self._settings()
        answer, reason = self._answers.get(bucket), "The host's update has failed on some rank."
        if answer is None or answer.settings not in (None, settings):
            self._answers.pop(bucket, None)
            size = bucket.group.size if dist.is_initialized() else 0
            try:
                self._ask(_Question(False, bucket.key[:], size))
            except (RankLostError, UsageError) as error:
                reason = f"{error} To avoid this, call engine.flush() on all ranks beforehand."
        if (answer := self._answers.get(bucket)) is None:
            warn_once(f"These weights lack the updates that ZenFlow has pending. {reason}")
            return None
        answer.unread.discard(fragment)
        if not answer.unread and answer.settings is not None:
            del self._answers[bucket]
        span = bucket.plan.spans[fragment.index]
        return answer.rows[:, span.start : span.stop]

    def forget_answers(self) -> None:
        """The pending updates may be about to change, unless the peers have left."""
        if not self._have_parted:
            self._answers.clear()

    def close(self) -> None:
        """Let go of the buckets."""
        self._answers, self._buckets = {}, {}

    def _ask(self, question: _Question) -> None:
        self._asked = question = question._replace(settings=tuple(map(astuple, self._settings())))
        try:
            while self._asked is not None:
                if not dist.is_initialized():  # This rank's responder has ended, and cannot call.
                    with suppress(RuntimeError):  # Nor is the store there, once rank 0 has gone.
                        self._order.call_for_peers(self._order.channel.rounds + 1)
                self._order.ask(self._task, "exit" if question.is_exit else CALL, tuple(question))
        finally:
            self._asked = None

    def _exit(self) -> None:
        self._is_exiting, deadline = True, time.monotonic() + _EXIT_PATIENCE_SECONDS
        with self._order.lock, suppress(RankLostError, UsageError):
            while self._buckets and self._has_any() and not self._have_parted:
                self._ask(_Question(True, is_overdue=time.monotonic() > deadline))
                time.sleep(_RETRY_SECONDS)

    def _answer(self, _: bool, questions: Mapping[int, Any]) -> None:
        question = _Question(*(least := min(questions.values())))
        settings = tuple(AdamSettings(*each) for each in question.settings)
        askers = [rank for rank, each in questions.items() if each == least]
        if question.is_exit:
            self._part(any(_Question(*each).is_overdue for each in questions.values()), settings)
        else:
            bucket = self._buckets.get(BucketKey(*question.bucket))
            rows = self._gather(bucket, settings, askers, on_device=len(askers) == question.size)
            if bucket is not None and rows is not None:
                unread = {each for each in bucket.fragments if len(each.info.shape) > 1}
                self._answers[bucket] = _Answer(rows, settings, unread)
        if self._order.rank in (questions if question.is_exit else askers):
            self._asked = None

    def _part(self, is_overdue: bool, settings: Settings) -> None:
        """Stage 3's sharded weights leave with their ranks, so their updates are of no use."""
        ranks = self._order.ranks
        shared = (b for _, b in sorted(self._buckets.items()) if b.group.size == len(ranks))
        buckets = [bucket for bucket in shared if not bucket.plan.sharding.reshards]
        size = sum(2 * bucket.plan.numel * bucket.plan.dtype.itemsize for bucket in buckets)
        can_keep = not self._is_exiting and size < get_accelerator().available_host_memory() // 2
        offers = self._order.channel.all_gather_number(CALL, can_keep)
        keeper = [rank for rank, offer in zip(ranks, offers, strict=True) if offer][:1]
        if keeper and not is_overdue:
            return
        self._answers.clear()
        self._have_parted = True
        for bucket in buckets if keeper else ():
            if (rows := self._gather(bucket, settings, keeper, on_device=False)) is not None:
                self._answers[bucket] = _Answer(rows, None, set())

    def _gather(
        self, bucket: Bucket | None, settings: Settings, receivers: list[int], on_device: bool
    ) -> torch.Tensor | None:
        """The whole bucket's two rows, on `receivers`. A rank with no part of it passes None."""
        channel = self._order.channel
        own = None if bucket is None else self._preview(bucket, settings)
        if any(channel.all_gather_number(CALL, bucket is not None and own is None)):
            return None
        if on_device:
            if bucket is None or own is None:
                return None
            group = bucket.group.through_backend()
            sent = group.empty(own.numel(), own.dtype).copy_(own.view(-1))
            return _join(bucket, group.all_gather(sent).wait(), group.ranks)
        places = [channel.ranks.index(rank) for rank in receivers]
        data = b"" if own is None else own.view(torch.uint8).numpy().tobytes()
        if not (data := channel.gather(CALL, data, places)) or bucket is None:
            return None
        senders = channel.ranks[places[0] :] + channel.ranks[: places[0]]
        return _join(bucket, torch.frombuffer(bytearray(data), dtype=bucket.plan.dtype), senders)


def _join(bucket: Bucket, gathered: torch.Tensor, senders: Sequence[int]) -> torch.Tensor:
    """Put the ranks' two rows end to end, in the order of their shards."""
    shard_of = dict(zip(bucket.group.ranks, bucket.plan.optimizer_shards, strict=True))
    starts = [shard_of[rank].start for rank in senders if rank in shard_of]
    parts = gathered.view(len(starts), 2, -1)
    return torch.cat([parts[i] for i in sorted(range(len(starts)), key=starts.__getitem__)], dim=1)
