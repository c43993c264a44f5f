"""One rank of one contender. It builds the training step, then does what the benchmark asks."""

import importlib
import os
import time
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from contenders import Contender
from workload import Workload

import zerocore
from zerocore.comm.communicators import get_communicators
from zerocore.comm.order import Order


class Rank:
    """The public methods are what the benchmark may ask for. All ranks are asked together."""

    def __init__(self, index: int, contender: Contender, workload: Workload) -> None:
        for name in ("torch._dynamo", contender.imports):  # Any optimizer would import the first.
            importlib.import_module(name)
        zerocore.init_distributed()
        self._contender, self._workload = contender, workload
        self._accelerator = zerocore.get_accelerator()
        self._tokens = workload.batch(index).to(self._accelerator.device())

    def build(self) -> float:
        started = self._together()
        self._step = self._contender.build(self._workload)
        return self._together() - started

    def step(self) -> float:
        started = self._together()
        self._loss = self._step(self._tokens).detach()
        return self._together() - started

    def loss(self) -> float:
        return self._loss.item()

    def device_peak(self) -> int:
        return self._accelerator.max_memory_allocated()

    def rounds(self) -> int:
        """How many host rounds there have been so far."""
        order = self._order()
        return order.channel.rounds if order else 0

    def time_a_round(self, repeats: int = 200) -> float:
        """One that waits for nothing else."""
        if (order := self._order()) is None:
            return 0
        order.barrier("benchmark")
        started = time.perf_counter()
        for _ in range(repeats):
            order.barrier("benchmark")
        return (time.perf_counter() - started) / repeats

    def _order(self) -> Order | None:
        return get_communicators().world if self._contender.imports.startswith("zerocore") else None

    def _together(self) -> float:
        self._accelerator.synchronize()
        dist.barrier()
        return time.perf_counter()


def serve(
    index: int, contender: Contender, workload: Workload, port: int, requests: Connection
) -> None:
    """The rank's process. It sleeps between requests."""
    size = str(workload.ranks)
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=size, LOCAL_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # DeepSpeed prints its progress.
    torch.set_num_threads(1)
    rank = Rank(index, contender, workload)
    requests.send(None)
    while True:
        requests.send(getattr(rank, requests.recv())())
