"""Simulates rank 0 of a large job at stage 3, beside FSDP2: the host's work, and what is exposed.

    python -m benchmarks.first_of_many [--ranks 8 256 1024]

The engine is the real one, on torch's fake process group; see gpu_check/fake_cluster.py. The model
has Llama-8B's depth, but is so narrow that a step's time is nearly all the host's. The config has
what Trainer makes of "auto". A transfer is *exposed* if no matrix product lies between its launch
and the wait for it. Those are the all-gathers of the embedding and the first block, which no
product precedes, their reduce-scatters, which none follows, and the persistent bucket's two.
"""

import argparse
import functools
import logging
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import zerocore
from benchmarks.gpu_check import simulated
from benchmarks.gpu_check.fake_cluster import join_as_first_of
from benchmarks.gpu_check.llama import Shape
from zerocore.comm import collectives
from zerocore.comm.communicators import get_communicators
from zerocore.zero import build

WARM_UP = 4
NARROW = Shape(width=128, head_width=4, shared_width=32, mlp_width=448, vocabulary=4008, tokens=8)
CONTENDERS = {"zerocore": simulated.our_step, "FSDP2": simulated.fsdp2_step}


class Exposure(TorchDispatchMode):
    """Counts zerocore's collectives, and those that it waits for with no product since launch."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._products = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._products += func is torch.ops.aten.mm.default
        return func(*args, **(kwargs or {}))

    def watch(self, kind: str, launch: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **options: Any) -> Any:
            launch(*arguments, **options)
            self.counts[kind] += 1
            at_launch = self._products

            def wait() -> None:
                self.counts[f"exposed {kind}"] += self._products == at_launch

            return mock.Mock(wait=wait)

        return watched


def serve(name: str, ranks: int, shape: Shape, requests: Connection) -> None:
    """One contender's process. It takes a step at each request, and then counts one more."""
    torch.set_num_threads(1)
    zerocore.utils.logger.setLevel(logging.ERROR)
    join_as_first_of(ranks)
    plan_for_gpus = functools.partial(build.plan_buckets, on_host=False, shares_memory=False)
    with mock.patch.object(build, "plan_buckets", lambda *given: plan_for_gpus(*given[:2])):
        step = CONTENDERS[name](shape)
    tokens = torch.randint(shape.vocabulary, (1, shape.tokens + 1))
    while requests.recv():
        started = time.perf_counter()
        step(tokens)
        requests.send(time.perf_counter() - started)
    requests.send(count_a_step(lambda: step(tokens)) if name == "zerocore" else {})
    dist.destroy_process_group()


def count_a_step(step: Callable[[], object]) -> dict[str, int]:
    exposure, channel = Exposure(), get_communicators().world.channel
    watched = {
        "all_gather_single": exposure.watch("all-gathers", collectives.all_gather_single),
        "reduce_scatter_single": exposure.watch(
            "reduce-scatters", collectives.reduce_scatter_single
        ),
    }
    before = channel.rounds
    with mock.patch.multiple(collectives, **watched), exposure:
        step()
    return {"host rounds": channel.rounds - before, **exposure.counts}


def measure(sizes: list[int], shape: Shape, steps: int, context: Any) -> dict[tuple[str, int], Any]:
    """The median step's seconds and the counts, by contender and size. All take turns."""
    connections, processes = {}, []
    for case in ((name, ranks) for ranks in sizes for name in CONTENDERS):
        connections[case], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(*case, shape, theirs), daemon=True))
        processes[-1].start()
        theirs.close()

    def ask(case: tuple[str, int], takes_step: bool) -> Any:
        connections[case].send(takes_step)
        return connections[case].recv()

    rounds = [{case: ask(case, True) for case in connections} for _ in range(WARM_UP + steps)]
    results = {
        case: (statistics.median(each[case] for each in rounds[WARM_UP:]), ask(case, False))
        for case in connections
    }
    for process in processes:
        process.join()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 256, 1024])
    parser.add_argument("--steps", type=int, default=11)
    options = parser.parse_args()
    results = measure(options.ranks, NARROW, options.steps, multiprocessing.get_context("spawn"))
    columns = ["host rounds", "all-gathers", "exposed all-gathers"]
    columns += ["reduce-scatters", "exposed reduce-scatters"]
    print(f"| Rank 0 of | zerocore, ms | FSDP2, ms | {' | '.join(columns)} |\n{'|--:' * 8}|")
    for ranks in options.ranks:
        (ours, counts), (theirs, _) = (results[name, ranks] for name in CONTENDERS)
        cells = [ranks, round(1000 * ours), round(1000 * theirs), *(counts[c] for c in columns)]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
