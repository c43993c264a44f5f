"""One contender's ranks, a process on each host, which train when it is their turn."""

import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import psutil
import torch
from contenders import Step
from namespaces import INTERFACE, Host
from workload import Workload

import zerocore

Build = Callable[[Workload], Step]


class Sample(NamedTuple):
    """One step."""

    seconds: float
    sent: float  # Bytes, with headers.
    loss: float


class Ranks:
    def __init__(self, build: Build, workload: Workload, hosts: Sequence[Host], port: int) -> None:
        context = multiprocessing.get_context("forkserver")
        self._processes = {}
        for index in range(len(hosts)):
            ours, theirs = context.Pipe()
            arguments = (build, workload, hosts, index, port, theirs)
            self._processes[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self._processes[ours].start()
            theirs.close()

    def train(self, steps: int) -> list[Sample]:
        """Take steps back to back. Each sample is the mean of the ranks'."""
        answers: dict[Connection, list[Sample]] = {}
        try:
            for connection in self._processes:
                connection.send(steps)
            while late := [each for each in self._processes if each not in answers]:
                answers |= {connection: connection.recv() for connection in wait(late)}
        except (EOFError, ConnectionError):
            raise SystemExit("A rank failed; see its output above.") from None
        by_step = zip(*answers.values(), strict=True)
        return [Sample(*map(statistics.mean, zip(*step, strict=True))) for step in by_step]

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.join()


def _serve(
    build: Build,
    workload: Workload,
    hosts: Sequence[Host],
    index: int,
    port: int,
    requests: Connection,
) -> None:
    hosts[index].enter()
    threading.Thread(target=_end_with_the_benchmark, daemon=True).start()
    os.environ.update(RANK=str(index), WORLD_SIZE=str(len(hosts)), LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR=hosts[0].address, MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, ZEROCORE_ACCELERATOR="cpu")
    torch.set_num_threads(1)
    zerocore.init_distributed()
    step, tokens = build(workload), workload.batch(index)
    while True:
        samples = []
        for _ in range(requests.recv()):
            sent, started = _bytes_sent(), time.perf_counter()
            loss = step(tokens).item()
            samples.append(Sample(time.perf_counter() - started, _bytes_sent() - sent, loss))
        requests.send(samples)


def _bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent


def _end_with_the_benchmark() -> None:
    """If that is killed the relay goes too, and a rank would wait for its peers in vain."""
    multiprocessing.parent_process().join()
    os._exit(1)
