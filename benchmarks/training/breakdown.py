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
from zerocore.comm.same_host import SameHostGroup
from zerocore.op_builder.host_ops import HostOps
from zerocore.zero import module_hooks
from zerocore.zero.bucket import Bucket
from zerocore.zero.reduction import Reducer
from zerocore.zero.residency import Residency, _Saver

STEPS = 25
REST = "Forward, backward and the rest"
ROWS = {
    "Adam": [(HostOps, "adam")],
    "Adding the ranks' parts": [(Bucket, "add_gradient")],
    "Packing the peers' parts": [(HostOps, "pack")],
    "Reading the peers' weights": [(SameHostGroup, "start_gather")],
    "The norm": [(HostOps, "sum_squares")],
    "Python for gradients": [(Reducer, "_arrive")],
    "Python for stage 3 weights": [
        *((module_hooks, name) for name in ("_enter", "_leave")),
        *((_Saver, name) for name in ("pack", "unpack")),
        *((Residency, name) for name in ("use", "done_with")),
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
