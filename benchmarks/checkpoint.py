"""Times a save against writing and syncing the same bytes raw, and measures the extra memory.

    zerocore --num_gpus 2 benchmarks/checkpoint.py [--small] [--folder DIR] [--json FILE]

The raw write and the save take turns, so that the disk's moods hit both alike. A load follows its
save, so it reads from the page cache. Memory is the rise in a rank's resident set.

With --tensors it instead compares the time for each tensor in models of 2,000 and 20,000 tiny ones.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import nn

import zerocore
from zerocore.checkpoint.export import export

WIDTH, SMALL_WIDTH, LAYERS, ROUNDS = 2048, 256, 12, 3
TENSORS, SMALL_TENSORS, TENSORS_IN_BLOCK = (2000, 20_000), (100, 200), 100
MIB = 2**20


def measure(action: Callable[[], Any]) -> tuple[float, int]:
    """The slowest rank's seconds, and the largest rise in any rank's memory."""
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample() -> None:
        while not finished.wait(0.005):
            sizes.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    dist.barrier()
    sampler.start()
    start = time.perf_counter()
    action()
    seconds = time.perf_counter() - start
    finished.set()
    sampler.join()
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, (seconds, max(sizes) - sizes[0]))
    return max(each[0] for each in results), max(each[1] for each in results)


def trained_engine(width: int, bf16: bool) -> zerocore.Engine:
    return trained(nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS))), width, bf16)


def trained(model: nn.Module, width: int, bf16: bool) -> zerocore.Engine:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": 3},
    }
    engine, *_ = zerocore.initialize(model=model, config=config)
    x = torch.randn(1, width, device=engine.device, dtype=next(model.parameters()).dtype)
    engine.backward(engine(x).sum())
    engine.step()
    return engine


def write_raw(engine: zerocore.Engine, path: Path) -> None:
    """This rank's masters and moments, with no format, checksum or agreement."""
    with open(path, "wb") as file:
        for fragment in engine.train_state.model.fragments():
            for flat in (fragment.master, fragment.state["exp_avg"], fragment.state["exp_avg_sq"]):
                file.write(flat.cpu().numpy().data)
        file.flush()
        os.fsync(file.fileno())


def one_round(engine: zerocore.Engine, folder: Path) -> dict[str, tuple[float, int]]:
    rank, saved, handles = engine.global_rank, folder / "saved", []
    folder.mkdir(exist_ok=True)
    actions = {
        "raw write and fsync": lambda: write_raw(engine, folder / f"raw{rank}"),
        "save": lambda: engine.save_checkpoint(saved),
        "load": lambda: engine.load_checkpoint(saved),
        "export": lambda: rank or export(saved, folder / "exported"),
        "async save, until it returns": lambda: handles.append(
            engine.save_checkpoint(saved, "async", async_save=True)
        ),
    }
    results = {name: measure(action) for name, action in actions.items()}
    handles[0].wait()
    if rank == 0:
        shutil.rmtree(folder)
    os.sync()
    dist.barrier()
    return results


def run(width: int, bf16: bool, folder: Path) -> dict[str, dict[str, float]]:
    engine, samples = trained_engine(width, bf16), defaultdict(list)
    for _ in range(ROUNDS):
        results = one_round(engine, folder)
        for name, (seconds, memory) in results.items():
            samples[name].append((seconds, seconds / results["raw write and fsync"][0], memory))
    engine.destroy()
    return {
        name: {
            "seconds": statistics.median(row[0] for row in rows),
            "share_of_raw": statistics.median(row[1] for row in rows),
            "extra_mib": max(row[2] for row in rows) / MIB,
        }
        for name, rows in samples.items()
    }


def show(report: dict[str, Any], width: int) -> None:
    table = Table("Precision", "Operation", "Seconds", "Times raw", "Extra MiB")
    for precision, rows in report.items():
        for name, row in rows.items():
            cells = f"{row['seconds']:.2f}", f"{row['share_of_raw']:.2f}", f"{row['extra_mib']:.0f}"
            table.add_row(precision, name, *cells)
    console = Console()
    console.print(
        f"{LAYERS * width * (width + 1) * 12 / MIB:.0f} MiB of state on {dist.get_world_size()} "
        f"ranks; the largest tensor has {width * width * 4 / MIB:.0f} MiB. Medians of {ROUNDS}.",
        table,
    )


def cost_per_tensor(tensors: int, folder: Path) -> dict[str, dict[str, float]]:
    """The first rank's microseconds. Its CPU time says more than the clock on a busy machine."""
    layers, blocks = range(TENSORS_IN_BLOCK // 2), range(tensors // TENSORS_IN_BLOCK)
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in layers)) for _ in blocks))
    engine, samples = trained(model, 4, bf16=True), defaultdict(list)
    for _ in range(ROUNDS):
        for name, action in [("save", engine.save_checkpoint), ("load", engine.load_checkpoint)]:
            dist.barrier()
            clock, cpu = time.perf_counter(), time.process_time()
            action(folder)
            samples[name].append((time.perf_counter() - clock, time.process_time() - cpu))
        dist.barrier()
        if engine.global_rank == 0:
            shutil.rmtree(folder)
    engine.destroy()
    return {
        name: {
            "clock": statistics.median(row[0] for row in rows) / tensors * 1e6,
            "cpu": statistics.median(row[1] for row in rows) / tensors * 1e6,
        }
        for name, rows in samples.items()
    }


def show_costs(report: dict[str, Any]) -> None:
    table = Table("Tensors", "Operation", "Microseconds for each", "Of them on the CPU")
    for tensors, rows in report.items():
        for name, row in rows.items():
            table.add_row(tensors, name, f"{row['clock']:.0f}", f"{row['cpu']:.0f}")
    Console().print(f"On {dist.get_world_size()} ranks. Medians of {ROUNDS}.", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", action="store_true", help="compare few tensors with many")
    parser.add_argument("--small", action="store_true", help="a quick run that measures little")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    zerocore.init_distributed()
    names = [f"zerocore-benchmark-{os.urandom(8).hex()}"]
    dist.broadcast_object_list(names)

    width, folder = SMALL_WIDTH if options.small else WIDTH, Path(options.folder, names[0])
    if options.tensors:
        counts = SMALL_TENSORS if options.small else TENSORS
        report = {str(count): cost_per_tensor(count, folder) for count in counts}
    else:
        report = {name: run(width, name == "bf16", folder) for name in ("fp32", "bf16")}
    if dist.get_rank() == 0:
        show_costs(report) if options.tensors else show(report, width)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
