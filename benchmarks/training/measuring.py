"""Running one contender in fresh rank processes, and measuring its time and memory."""

import importlib
import multiprocessing
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from contenders import Contender
from workload import Workload

import zerocore
from zerocore.comm.channel import Channel


@dataclass(frozen=True)
class Result:
    start_seconds: float  # Building the model and the engine.
    step_seconds: float  # The median.
    memory: float  # Peak bytes above the baseline, summed over ranks.
    growth: float  # Bytes gained between the first timed step and the last, summed over ranks.
    loss: float
    rounds: float  # The coordinator's, for each step.
    round_seconds: float  # Of one round that waits for nothing else.


def measure(contender: Contender, workload: Workload) -> Result:
    context = multiprocessing.get_context("spawn")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    reports, sampling = context.SimpleQueue(), context.Event()
    arguments = (contender, workload, store.port, reports, sampling)
    ranks = [context.Process(target=_rank, args=(r, *arguments)) for r in range(workload.ranks)]
    for process in ranks:
        process.start()
    peak, results = 0, []
    try:
        while len(results) < len(ranks):
            if not reports.empty():
                results.append(reports.get())
            elif any(process.exitcode for process in ranks):
                raise SystemExit("A rank failed; see its output above.")
            elif sampling.wait(0.2):  # Reading PSS takes a core, so never during timed steps.
                peak = max(peak, sum(_pss(process.pid) for process in ranks))
                time.sleep(0.005)
    finally:
        for process in ranks:
            process.kill()
            process.join()
        for leftover in Path("/dev/shm").glob(f"deepspeed*_{store.port}_*"):
            leftover.unlink()

    def total(key: str) -> float:
        return sum(result[key] for result in results)

    first, on_host = results[0], zerocore.get_accelerator().name == "cpu"
    memory = peak - total("baseline") if on_host else total("device_peak")
    timings = first["start"], statistics.median(first["steps"])
    loss = total("loss") / len(results)
    return Result(*timings, memory, total("growth"), loss, first["rounds"], first["round"])


def _pss(pid: int | None) -> int:
    return psutil.Process(pid).memory_full_info().pss


def _rank(
    rank: int, contender: Contender, workload: Workload, port: int, reports: Any, sampling: Any
) -> None:
    size = str(workload.ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # DeepSpeed prints its progress.
    torch.set_num_threads(1)
    for name in ("torch._dynamo", contender.imports):  # Any optimizer would import the first.
        importlib.import_module(name)
    zerocore.init_distributed()
    accelerator = zerocore.get_accelerator()
    tokens = workload.batch(rank).to(accelerator.device())

    def together() -> float:
        accelerator.synchronize()
        dist.barrier()
        return time.perf_counter()

    started = together()
    report: dict[str, Any] = {"baseline": _pss(None), "steps": []}
    sampling.set()
    step = contender.build(workload)
    report["start"] = together() - started
    for _ in range(workload.warm_up):
        step(tokens)
    together()
    sampling.clear()

    channel = _coordinators_channel(contender)
    before, rounds = _pss(None), channel.rounds if channel else 0
    time.sleep(0.1)
    for _ in range(workload.steps):
        started = together()
        step(tokens)
        report["steps"].append(together() - started)
    report["growth"] = _pss(None) - before
    report["rounds"] = (channel.rounds - rounds) / workload.steps if channel else 0
    report["round"] = _time_a_round() if channel else 0

    sampling.set()
    report["loss"] = step(tokens).item()
    report["device_peak"] = accelerator.max_memory_allocated()
    together()
    reports.put(report)
    time.sleep(60)  # Until the parent has stopped sampling, and ends this process.


def _coordinators_channel(contender: Contender) -> Channel | None:
    from zerocore.comm.fabric import get_fabric

    return get_fabric().world.channel if contender.imports.startswith("zerocore") else None


def _time_a_round(repeats: int = 200) -> float:
    from zerocore.comm.fabric import get_fabric

    coordinator = get_fabric().world
    coordinator.meet("benchmark")
    started = time.perf_counter()
    for _ in range(repeats):
        coordinator.meet("benchmark")
    return (time.perf_counter() - started) / repeats
