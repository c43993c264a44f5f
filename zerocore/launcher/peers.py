"""Launchers that were started separately, one on each node, and that end together.

They talk through the store where the ranks meet, so they need no port of their own. Each keeps one
key up to date: a count while its ranks run, then their outcome. Every launcher stays until it knows
all the outcomes, and so all of them end with the same first failure, or restart together.
"""

import dataclasses
import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from zerocore.errors import ConfigError, RankLostError
from zerocore.launcher.failure import Blame, Failure, decode_outcome, encode_outcome, first_failure
from zerocore.launcher.job import Job
from zerocore.launcher.node import host_store, run_node
from zerocore.launcher.supervisor import Supervisor
from zerocore.log import logger

if TYPE_CHECKING:
    from torch.distributed import Store

_PREFIX = "zerocore.launcher"
_POLL_SECONDS = 0.2
# As long as torch gives ranks to arrive, since a cluster may be slow to start a node.
_JOIN_TIMEOUT = timedelta(minutes=30)


class Meeting:
    """One launcher's connection to the store, which lasts through all attempts."""

    def __init__(self, job: Job, node_rank: int) -> None:
        from torch.distributed import TCPStore

        self._node_rank = node_rank
        self.lost_nodes: set[int] = set()
        if node_rank == 0:
            job, self._store = host_store(job)
        else:
            logger.info("Looking for node 0 at %s, port %d.", job.master_addr, job.master_port)
            with _reaching_node_0(job):
                self._store = TCPStore(job.master_addr, job.master_port, timeout=_JOIN_TIMEOUT)
        self._port = job.master_port

    def run_attempt(self, job: Job) -> Failure | None:
        """Wait for every node's launcher, run the ranks, and return the job's first failure."""
        from torch.distributed import PrefixStore

        job = dataclasses.replace(job, master_port=self._port)
        if self._node_rank == 0 and job.restarts:
            # The new ranks would take these for their peers' addresses.
            for key in self._store.list_keys():
                if not key.startswith(_PREFIX):
                    self._store.delete_key(key)
        with _reaching_node_0(job):
            store = PrefixStore(f"{_PREFIX}{job.restarts}", self._store)
            peers = _Peers(job, self._node_rank, store)
        self.lost_nodes = peers.lost_nodes
        return peers.run()


@contextmanager
def _reaching_node_0(job: Job) -> Iterator[None]:
    from torch.distributed import DistError

    try:
        yield
    except DistError:
        raise RankLostError(
            f"Cannot reach the launcher on {job.nodes[0].host} at {job.master_addr}, port "
            f"{job.master_port}. Check that it runs, and --master_addr and --master_port."
        ) from None


class _Peers:
    """The launchers during one attempt."""

    def __init__(self, job: Job, node_rank: int, store: "Store") -> None:
        self._job, self._node_rank, self._store = job, node_rank, store
        self._outcomes: dict[int, Failure | None] = {}
        self.lost_nodes: set[int] = set()
        self._join()
        self._heard = [time.monotonic()] * len(job.nodes)

    def run(self) -> Failure | None:
        """Run this node's ranks, and return the first failure of the whole job."""
        name = f"The launcher on {self._job.nodes[self._node_rank].host}"
        supervisor = Supervisor(self._job.grace_period, self._job.save_timeout, name)
        # Two threads, since a call to the store can hang when its host does.
        talk = threading.Thread(target=self._talk, daemon=True)
        watch = threading.Thread(target=self._watch, args=(supervisor,), daemon=True)
        talk.start()
        watch.start()
        self._outcomes[self._node_rank] = run_node(self._job, self._node_rank, supervisor)
        watch.join()
        if 0 not in self.lost_nodes:
            talk.join(self._job.connection_timeout)
        return first_failure(filter(None, self._outcomes.values()))

    def _join(self) -> None:
        nodes = self._job.nodes
        sizes = "+".join(str(len(node.slots)) for node in nodes)
        counts = f"{sizes} ranks and up to {self._job.max_restarts} restarts"
        if self._node_rank == 0:
            self._store.set("counts", counts)
        if (expected := self._store.get("counts").decode()) != counts:
            raise ConfigError(
                f"This node counts {counts}, but node 0 counts {expected}. "
                "Give every node the same hostfile and flags."
            )
        if self._store.add(f"claims{self._node_rank}", 1) > 1:
            raise ConfigError(
                f"Another launcher has --node_rank {self._node_rank}. Give each its own."
            )
        self._store.set(f"node{self._node_rank}", "running")

        start = time.monotonic()
        remind_at = start + 5
        patience = _JOIN_TIMEOUT
        if self._job.restarts:  # All were running a moment ago.
            patience = timedelta(seconds=self._job.connection_timeout)
        while absent := [
            n.host for i, n in enumerate(nodes) if not self._store.check([f"node{i}"])
        ]:
            if time.monotonic() > start + patience.total_seconds():
                raise RankLostError(f"No launcher started on {', '.join(absent)} in {patience}.")
            if time.monotonic() > remind_at:
                logger.info("Waiting for the launcher on %s.", ", ".join(absent))
                remind_at += 60
            time.sleep(_POLL_SECONDS)

    def _talk(self) -> None:
        from torch.distributed import DistError

        keys = [f"node{node_rank}" for node_rank in range(len(self._job.nodes))]
        previous = [b""] * len(keys)
        try:
            for beat in itertools.count():
                is_last = len(self._outcomes) == len(keys)
                state = f"running {beat}"
                if self._node_rank in self._outcomes:
                    state = encode_outcome(self._outcomes[self._node_rank])
                self._store.set(keys[self._node_rank], state)
                if is_last:
                    break
                states = self._store.multi_get(keys)
                for node_rank, (old, new) in enumerate(zip(previous, states, strict=True)):
                    if not new.startswith(b"running"):
                        self._outcomes.setdefault(node_rank, decode_outcome(new))
                    # Any answer at all is a sign of life from node 0, which serves the store.
                    if new != old or node_rank == 0:
                        self._heard[node_rank] = time.monotonic()
                previous = states
                time.sleep(_POLL_SECONDS)
            self._leave()
        except DistError:
            self._lose(0, "closed its connection")

    def _leave(self) -> None:
        """Node 0 leaves last, since the store goes with it."""
        self._store.add("left", 1)
        reachable = len(self._job.nodes) - len(self.lost_nodes)
        while self._node_rank == 0 and self._store.add("left", 0) < reachable:
            time.sleep(_POLL_SECONDS)

    def _watch(self, supervisor: Supervisor) -> None:
        others = [index for index in range(len(self._job.nodes)) if index != self._node_rank]
        timeout, asked = self._job.connection_timeout, False
        while True:
            if self._node_rank > 0 and time.monotonic() - self._heard[0] > timeout:
                self._lose(0, f"has not answered for {timeout:g} s")
            for node_rank in others:
                silence = self._heard[0] - self._heard[node_rank]
                if node_rank not in self._outcomes and silence > timeout:
                    self._lose(node_rank, f"has not answered for {timeout:g} s")
            if not asked and any(self._outcomes.get(node_rank) for node_rank in others):
                supervisor.request_stop(Failure(Blame.BYSTANDER, "Another node failed."))
                asked = True
            if len(self._outcomes) == len(self._job.nodes):
                return
            time.sleep(_POLL_SECONDS)

    def _lose(self, node_rank: int, how: str) -> None:
        summary = f"First failure: the launcher on {self._job.nodes[node_rank].host} {how}."
        failure = Failure(Blame.OWN, summary, moment=self._heard[node_rank], is_final=True)
        self.lost_nodes.add(node_rank)
        # With node 0 goes all news of the others.
        for unknown in range(len(self._job.nodes)) if node_rank == 0 else [node_rank]:
            if unknown != self._node_rank:
                self._outcomes.setdefault(unknown, failure)
