"""Where a step's time goes, on CPU ranks of one host. Each row leaves out the rows inside it.

zerocore --num_gpus 2 benchmarks/training/breakdown.py
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import contenders
import torch
import torch.distributed as dist
from workload import Workload

import zerocore
from zerocore.comm.channel import Channel
from zerocore.comm.shared_memory.collectives import SharedMemoryCollectives
from zerocore.op_builder.host_ops import HostOps
from zerocore.zero.grads.reducer import Reducer
from zerocore.zero.grads.shard import GradientShard
from zerocore.zero.stage3 import hooks
from zerocore.zero.stage3.policy import UnshardPolicy
from zerocore.zero.stage3.scheduler import Scheduler, _Saver

STEPS = 25
REST = "Forward, backward and the rest"
ROWS = {
    "Adam": [(HostOps, "adam")],
    "Reduce-scatter: adding the ranks' parts": [(GradientShard, "add")],
    "Reduce-scatter: packing the peers' parts": [(HostOps, "pack")],
    "All-gather: reading the peers' weights": [(SharedMemoryCollectives, "_read")],
    "The norm": [(HostOps, "sum_squares")],
    "Python for gradients": [(Reducer, "_arrive")],
    "Python for stage 3 weights": [
        *((hooks, name) for name in ("_enter", "_leave")),
        *((_Saver, name) for name in ("pack", "unpack")),
        (Scheduler, "use"),
        (UnshardPolicy, "done_with"),
    ],
    "Waiting for the slower rank": [(Channel, "exchange")],
}
_seconds: Counter[str] = Counter()
_open_rows: list[str] = []


def timed(function: Callable[..., Any], row: str) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        _open_rows.append(row)
        started = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            elapsed = time.perf_counter() - started
            _seconds[_open_rows.pop()] += elapsed
            if _open_rows:
                _seconds[_open_rows[-1]] -= elapsed

    return run


def main() -> None:
    for row, places in ROWS.items():
        for owner, name in places:
            setattr(owner, name, timed(getattr(owner, name), row))
    torch.set_num_threads(1)
    zerocore.init_distributed()
    workload = Workload()
    tokens = workload.batch(dist.get_rank())
    steps = {"Floor": contenders.floor(workload)}
    steps |= {f"Stage {stage}": contenders.ours(workload, stage) for stage in contenders.STAGES}
    samples: dict[str, list[Counter[str]]] = {name: [] for name in steps}
    for _ in range(workload.warm_up + STEPS):
        for name, step in steps.items():
            dist.barrier()
            _seconds.clear()
            timed(step, REST)(tokens)
            samples[name].append(_seconds.copy())

    if dist.get_rank() == 0:
        print(f"| ms | {' | '.join(steps)} |\n|---{'|--:' * len(steps)}|")
        for row in (REST, *ROWS):
            medians = [
                statistics.median(s[row] for s in each[-STEPS:]) for each in samples.values()
            ]
            print(f"| {row} | {' | '.join(f'{1000 * m:.0f}' if m else '' for m in medians)} |")


if __name__ == "__main__":
    main()
