"""Trains a 200M-parameter GPT with its state on a disk, and measures the memory and the update.

    zerocore --num_gpus 2 --module benchmarks.nvme [--folder DIR] [--width N] [--depth N]

Memory is the peak of a rank's resident set since it started, which includes Python and torch.
`step` and raw transfers of the same bytes take turns, so that the disk's moods hit both alike. The
raw ones are direct, on a file that has been written before, with no work in between; the quickest
of several numbers of threads and lengths of request counts.
"""

import argparse
import json
import mmap
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import zerocore
from benchmarks.training.workload import ADAMW, Workload, next_token_loss
from zerocore.accelerator.host import peak_resident_memory, reset_peak_resident_memory

MIB = 2**20
RAW_WAYS = [(2, 16 * MIB), (8, 4 * MIB)]  # Threads, and bytes in a request.


class RawFile:
    def __init__(self, folder: str, nbytes: int) -> None:
        self._descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)
        self._nbytes = -(-nbytes // (16 * MIB)) * 16 * MIB
        os.posix_fallocate(self._descriptor, 0, self._nbytes)
        self.transfer(0, self._nbytes, *RAW_WAYS[0])

    def transfer(self, read: int, written: int, threads: int, length: int) -> None:
        """Read and write so many bytes, with both kinds of request spread over the whole time."""
        requests = sorted(
            (start / total, is_write, start % self._nbytes, min(length, total - start) & -4096)
            for is_write, total in enumerate((read, written))
            for start in range(0, total, length)
        )

        def work(first: int) -> None:
            with mmap.mmap(-1, length, mmap.MAP_PRIVATE) as memory, memoryview(memory) as view:
                view[:] = os.urandom(4096) * (length // 4096)
                for _, is_write, offset, size in requests[first::threads]:
                    (os.pwritev if is_write else os.preadv)(self._descriptor, [view[:size]], offset)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))

    def close(self) -> None:
        os.close(self._descriptor)


def largest(value: float) -> float:
    dist.all_gather_object(values := [0.0] * dist.get_world_size(), value)
    return max(values)


def peak() -> float:
    return largest(peak_resident_memory()) / 1e6


def timed(action: Callable[..., Any], *arguments: Any) -> float:
    """The slowest rank's seconds."""
    dist.barrier()
    start = time.perf_counter()
    action(*arguments)
    return largest(time.perf_counter() - start)


def transferred() -> tuple[int, int]:
    """The bytes that this process has read from and written to disks."""
    counters = psutil.Process().io_counters()
    return counters.read_bytes, counters.write_bytes


def run(workload: Workload, folder: str) -> Iterator[tuple[str, float]]:
    offload = {"device": "nvme", "nvme_path": folder}
    config = {
        "train_micro_batch_size_per_gpu": workload.rows,
        "gradient_accumulation_steps": workload.accumulation,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "bf16": {"enabled": workload.bf16},
        "activation_checkpointing": {"enabled": True},
        "zero_optimization": {"stage": 3, "offload_optimizer": offload, "offload_param": offload},
    }
    torch.optim.AdamW([torch.zeros(1)])  # It imports much of torch.
    yield "peak MB, of Python and torch alone", peak()
    with zerocore.zero.Init(config=config):
        model = workload.model()
    engine, *_ = zerocore.initialize(model=model, config=config)
    yield "parameters", sum(each.ds_numel for each in model.parameters())
    yield "peak MB, after initialize", peak()
    tokens, losses = workload.batch(dist.get_rank()).to(engine.device), []

    def window() -> None:
        for index in range(workload.accumulation):
            if index:
                engine.step()
            engine.backward(loss := next_token_loss(engine, tokens))
        losses.append(loss.item())

    for _ in range(workload.warm_up):
        window()
        engine.step()
    yield "peak MB, after training", peak()
    on_disk, rounds = engine.memory_report().disk.total, []
    yield "MB on the disk for each rank", on_disk / 1e6

    with closing(RawFile(folder, on_disk)) as raw:
        for _ in range(workload.steps):
            passes, before = timed(window), transferred()
            step = timed(engine.step)
            read, written = (new - old for new, old in zip(transferred(), before, strict=True))
            raws = [timed(raw.transfer, read, written, *way) for way in RAW_WAYS]
            rounds.append((passes, step, *raws))
    passes, step, *raws = map(statistics.median, zip(*rounds, strict=True))
    yield from {
        "first loss": losses[0],
        "last loss": losses[-1],
        "MB read in step": read / 1e6,
        "MB written in step": written / 1e6,
        "seconds in forward and backward": passes,
        "seconds in step": step,
        "seconds raw": min(raws),
        "step / raw": step / min(raws),
    }.items()

    reset_peak_resident_memory()
    saves = Path(folder, f"zerocore-benchmark-{os.getppid()}")
    try:
        engine.save_checkpoint(saves)
        engine.load_checkpoint(saves)
        yield "peak MB in a save and a load", peak()
    finally:
        shutil.rmtree(saves, ignore_errors=True)
    engine.destroy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure")
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--depth", type=int, default=112)
    parser.add_argument("--accumulation", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    folder, target, _ = map(options.pop, ("folder", "json", "local_rank"))
    if zerocore.get_accelerator().name == "cpu":
        # A CPU build of torch comes without Triton, but loads one that it finds, which is large.
        sys.modules["triton"] = None
    zerocore.init_distributed()
    report = {}
    for name, report[name] in run(Workload(**options, warm_up=3), folder):
        if dist.get_rank() == 0:
            print(f"{name:<36}{report[name]:>16,.2f}", flush=True)
    if target and dist.get_rank() == 0:
        target.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
