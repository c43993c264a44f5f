"""Real rank processes that are started once and run many tests.

    def test_something(ranks):
        results = ranks(2).run(function, argument)   # function(argument) on each rank

The function may be a closure. An exception on any rank fails the test with that rank's traceback.
"""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback

import cloudpickle
import torch
import torch.distributed as dist

import zerocore
from zerocore.comm.world import select_device

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    ["torch._dynamo", "zerocore.engine.initialize", "pytest", __name__]
)


class RankFailure(AssertionError):
    pass


class RankPool:
    def __init__(self, size, timeout=60):
        self.size = size
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        on_accelerator = zerocore.get_accelerator().device_count() >= size
        self._connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = FORK_SERVER.Pipe()
            arguments = (rank, size, self._store.port, timeout, on_accelerator, theirs)
            process = FORK_SERVER.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._connections.append(ours)
            self.processes.append(process)
        self.is_healthy = True

    def run(self, function, *args, **kwargs):
        """Each rank's result."""
        outcomes = self.outcomes(function, *args, stop_at_failure=True, **kwargs)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, RankFailure):
                raise RankFailure(f"rank {rank} of {self.size} failed:\n{outcome}")
        return outcomes

    def outcomes(self, function, *args, stop_at_failure=False, **kwargs):
        """Each rank's result, or a RankFailure with its traceback."""
        self.is_healthy = False
        job = cloudpickle.dumps((function, args, kwargs))
        for connection in self._connections:
            connection.send_bytes(job)
        outcomes = [None] * self.size
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        deadline = time.monotonic() + 240
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {list(waiting.values())} hang"
            rank = waiting.pop(ready[0])
            try:
                outcomes[rank] = cloudpickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                outcomes[rank] = RankFailure("the process died")
            if stop_at_failure and isinstance(outcomes[rank], RankFailure):
                break
        self.is_healthy = not any(isinstance(outcome, RankFailure) for outcome in outcomes)
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _serve(rank, size, port, timeout, on_accelerator, connection):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Gloo's socket thread spins on a lock whose holder it has just preempted, which doubles the
    # cost of small collectives where cores are few. Under this policy a waking thread waits.
    with contextlib.suppress(OSError):  # Not every sandbox allows it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Ranks take the GPUs where there is one for each, and otherwise the CPU.
    if not on_accelerator:
        os.environ["ZEROCORE_ACCELERATOR"] = "cpu"
    torch.set_num_threads(1)
    select_device()
    if (device := zerocore.get_accelerator().device()).type != "cpu":
        torch.set_default_device(device)
        torch.backends.cudnn.allow_tf32 = False
    backend = zerocore.get_accelerator().communication_backend_name()
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    zerocore.init_distributed(timeout=timeout)
    zerocore.utils.logger.setLevel(logging.WARNING)
    gc.freeze()  # Or each collection would walk all of torch.
    with contextlib.suppress(EOFError):
        while True:
            job = connection.recv_bytes()
            try:
                function, args, kwargs = cloudpickle.loads(job)
                outcome = cloudpickle.dumps(function(*args, **kwargs))
            except BaseException:
                outcome = cloudpickle.dumps(RankFailure(traceback.format_exc()))
            connection.send_bytes(outcome)


@contextlib.contextmanager
def logged(level=logging.WARNING):
    """The messages that zerocore logs in this block."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("zerocore")
    old_level = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
