"""Measuring the time and memory of contenders, each in rank processes of its own."""

import multiprocessing
import os
import re
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

import rank
import torch.distributed as dist
from contenders import Contender
from workload import Workload

import zerocore

_SAMPLING_SECONDS = 0.005


@dataclass(frozen=True)
class Result:
    start_seconds: float  # Building the model and the engine.
    step_seconds: float  # The median.
    memory: float  # Peak bytes above the baseline, summed over ranks.
    growth: float  # Bytes gained between the first timed step and the last, summed over ranks.
    loss: float
    rounds: float  # Host rounds, for each step.
    round_seconds: float  # Of one round that waits for nothing else.
    steps: tuple[float, ...] = ()  # The seconds of each timed one.


def measure_in_turns(runs: Sequence[tuple[Contender, Workload]]) -> list[Result]:
    """The runs take one step each, over and over, so a slow spell slows them all alike."""
    with ExitStack() as stack:
        jobs = []
        for contender, workload in runs:
            jobs.append(stack.enter_context(closing(Job(contender, workload))))
            jobs[-1].warm_up()
        for _ in range(max(workload.steps for _, workload in runs)):
            for job in jobs:
                job.time_a_step()
        return [job.result() for job in jobs]


class Job:
    """The ranks of one contender."""

    def __init__(self, contender: Contender, workload: Workload) -> None:
        self._workload = workload
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._steps: list[float] = []
        self._peak = 0
        self._ranks = {}
        context = multiprocessing.get_context("spawn")
        for index in range(workload.ranks):
            ours, theirs = context.Pipe()
            arguments = (index, contender, workload, self._store.port, theirs)
            self._ranks[ours] = context.Process(target=rank.serve, args=arguments)
            with mock.patch.dict(os.environ, {**contender.environment, **os.environ}):
                self._ranks[ours].start()
            theirs.close()

    def warm_up(self) -> None:
        self._answers()  # The ranks have finished importing.
        self._baseline = self._memory()
        self._start_seconds = self.ask("build", sampling=True)[0]
        for _ in range(self._workload.warm_up):
            self.ask("step", sampling=True)
        self._warm_memory, self._warm_rounds = self._memory(), self.ask("rounds")[0]

    def time_a_step(self) -> None:
        self._steps.append(self.ask("step")[0])

    def result(self) -> Result:
        growth = self._memory() - self._warm_memory
        rounds = (self.ask("rounds")[0] - self._warm_rounds) / len(self._steps)
        self.ask("step", sampling=True)
        on_host = zerocore.get_accelerator().name == "cpu"
        return Result(
            self._start_seconds,
            statistics.median(self._steps),
            self._peak - self._baseline if on_host else sum(self.ask("device_peak")),
            growth,
            statistics.mean(self.ask("loss")),
            rounds,
            self.ask("time_a_round")[0],
            tuple(self._steps),
        )

    def ask(self, method: str, sampling: bool = False) -> list[Any]:
        """Call a method of `rank.Rank`. Sampling memory takes a core, so no timed step does."""
        for connection in self._ranks:
            connection.send(method)
        while sampling:  # The last sample follows the answer, so a quick call has one too.
            sampling = not wait(self._ranks, _SAMPLING_SECONDS)
            self._peak = max(self._peak, self._memory())
        return self._answers()

    def close(self) -> None:
        for process in self._ranks.values():
            process.kill()
            process.join()
        for leftover in Path("/dev/shm").glob(f"deepspeed*_{self._store.port}_*"):
            leftover.unlink()

    def _answers(self) -> list[Any]:
        answers = {}
        try:
            while late := [each for each in self._ranks if each not in answers]:
                answers |= {connection: connection.recv() for connection in wait(late)}
        except (EOFError, ConnectionError):
            raise SystemExit("A rank failed; see its output above.") from None
        return [answers[connection] for connection in self._ranks]

    def _memory(self) -> int:
        """The ranks' PSS, summed, as it would be if no other job shared their libraries."""
        folders = [Path(f"/proc/{process.pid}") for process in self._ranks.values()]
        own = sum(_bytes(each / "smaps_rollup", "Pss_Anon|Pss_Shmem") for each in folders)
        return own + max(_bytes(each / "status", "RssFile") for each in folders)


def _bytes(path: Path, fields: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^(?:{fields}):\s+(\d+) kB", path.read_text(), re.M)))
