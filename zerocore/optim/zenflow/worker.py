"""The host's side of the work: on threads with cores of their own, or else in line."""

import os
import socket
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar, NamedTuple

import torch

from zerocore.accelerator import get_accelerator
from zerocore.config.zero import ZenFlowConfig
from zerocore.parallel.mesh import world_control

Job = Future[None]


class Cores(NamedTuple):
    """Where a thread may run, and how many threads its ops may use."""

    allowed: frozenset[int]
    threads: int

    @classmethod
    def current(cls) -> "Cores":
        """The calling thread's."""
        return cls(frozenset(os.sched_getaffinity(0)), torch.get_num_threads())

    def take(self) -> None:
        """Make them the calling thread's, and those of the threads that it starts."""
        os.sched_setaffinity(0, self.allowed)
        torch.get_num_threads()  # A thread's first call resets its count to the process's.
        torch.set_num_threads(self.threads)


def divide_cores(
    cores: Cores, usable: int, place: int, ranks: int, training_share: float
) -> tuple[Cores, Cores]:
    """Training's and the worker's, for the rank at `place` among `ranks` with the same `cores`.

    `usable` is how many of them a quota lets those ranks keep busy.
    """
    budget = usable // ranks
    if budget < 2:
        return cores, cores._replace(threads=1)
    ordered, each = sorted(cores.allowed), len(cores.allowed) // ranks
    own = ordered[place * each : (place + 1) * each]
    training_threads = min(max(round(training_share * budget), 1), budget - 1)
    cut = each * training_threads // budget
    return (
        Cores(frozenset(own[:cut]), min(cores.threads, training_threads)),
        Cores(frozenset(own[cut:]), budget - training_threads),
    )


class Worker:
    """Runs each job as it is given. After one has failed it runs no more."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self.last_addition: Job | None = None  # If that may still be running.

    def add_up(self, work: Callable[[], None]) -> Job:
        """Start a job that fetches gradients. These run in order."""
        job = Job()
        self.run(work)
        job.set_result(None)
        return job

    def update(self, work: Callable[[], None]) -> Job:
        """Start a job that steps the optimizer. These run in order too, and after those."""
        return self.add_up(work)

    def wait(self, jobs: Iterable[Job | None]) -> None:
        """Block until the jobs have ended, well or not."""
        for job in filter(None, jobs):
            job.result()

    def close(self) -> None:
        """Finish the jobs that were started."""

    def run(self, work: Callable[[], None]) -> None:
        """Do a job on the calling thread."""
        if self.failure is None:
            try:
                work()
            except Exception as error:
                self.failure = error


class BackgroundWorker(Worker):
    """Two threads, since gradients must keep arriving during an update that takes several steps.

    An update starts only when there is nothing to add, which the next step would wait for.
    Making one is collective. It confines the calling thread to training's cores until `close`.
    """

    _open: ClassVar[weakref.WeakSet["BackgroundWorker"]] = weakref.WeakSet()

    def __init__(self, training_share: float) -> None:
        super().__init__()
        # The workers of several engines share their cores.
        earlier = next(iter(self._open), None)
        self._rank_cores: Cores = earlier._rank_cores if earlier else Cores.current()
        self._open.add(self)
        world, accelerator = world_control("initialize"), get_accelerator()
        mine = (socket.gethostname(), self._rank_cores.allowed)
        rivals = [rank for rank, theirs in world.all_gather_object(mine).items() if theirs == mine]
        self._rank_cores.take()
        place, usable = rivals.index(world.rank), accelerator.usable_cores()
        training, own = divide_cores(self._rank_cores, usable, place, len(rivals), training_share)

        self._adding = ThreadPoolExecutor(1, "zenflow-add")
        self._updating = ThreadPoolExecutor(1, "zenflow-update")
        for thread in (self._adding, self._updating):
            thread.submit(accelerator.set_device, accelerator.current_device()).result()
            thread.submit(own.take).result()
        training.take()

    def add_up(self, work: Callable[[], None]) -> Job:
        self.last_addition = self._adding.submit(self.run, work)
        return self.last_addition

    def update(self, work: Callable[[], None]) -> Job:
        def after_additions() -> None:
            self.wait([self.last_addition])
            work()

        return self._updating.submit(self.run, after_additions)

    def close(self) -> None:
        self._adding.shutdown()
        self._updating.shutdown()
        self._open.discard(self)
        if not self._open:
            self._rank_cores.take()


def start_worker(config: ZenFlowConfig) -> Worker:
    """The worker that the config asks for. Collective over the whole job."""
    return BackgroundWorker(config.pt_reserved_cores_perc) if config.overlap_step else Worker()
