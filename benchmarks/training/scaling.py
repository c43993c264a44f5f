"""How zerocore's costs grow with parameters, with the number of tensors, and with time."""

import argparse
import dataclasses

from contenders import STAGES, all_contenders
from measuring import Result, measure_in_turns
from workload import Workload

_TENSORS_IN_A_BLOCK = 12


def measure(stage: int, *workloads: Workload) -> dict[Workload, Result]:
    ours = all_contenders()[f"zerocore {stage}"]
    results = measure_in_turns([(ours, workload) for workload in workloads])
    return dict(zip(workloads, results, strict=True))


def parameters(stage: int) -> None:
    workloads = Workload(steps=9), Workload(width=1024, depth=33, steps=9)
    for workload, result in measure(stage, *workloads).items():
        count = workload.parameters()
        print(
            f"stage {stage}, {count / 1e6:.0f}M parameters: "
            f"{result.step_seconds / count * 1e9:.1f} ns a step and "
            f"{result.memory / count / workload.ranks:.1f} bytes for each"
        )


def tensors(stage: int) -> None:
    counts = 1000, 5000
    workloads = (Workload(width=16, depth=n // _TENSORS_IN_A_BLOCK, vocabulary=64) for n in counts)
    names, contenders = (f"zerocore {stage}", "floor"), all_contenders()
    results = measure_in_turns([(contenders[name], each) for each in workloads for name in names])
    for count, result, floor in zip(counts, results[::2], results[1::2], strict=True):
        print(
            f"stage {stage}, {count} tensors: {result.start_seconds / count * 1e6:.0f} µs to start "
            f"and {result.step_seconds / count * 1e6:.0f} µs a step for each, "
            f"{result.step_seconds / floor.step_seconds:.2f}x the floor"
        )


def steps(stage: int) -> None:
    """A leak would show in the later thousand too, and a cache that fills only in the first."""
    small = Workload(width=192, depth=2, vocabulary=1024, context=8, tokens=8, steps=1000)
    workloads = (dataclasses.replace(small, warm_up=warm_up) for warm_up in (20, 2000))
    for workload, result in measure(stage, *workloads).items():
        print(
            f"stage {stage}, {workload.steps} steps after {workload.warm_up}: memory changed by "
            f"{result.growth / 2**20:+.1f} of {result.memory / 2**20:.0f} MiB"
        )


def main() -> None:
    parts = {part.__name__: part for part in (parameters, tensors, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--stages", nargs="+", type=int, choices=STAGES, default=STAGES)
    arguments = parser.parse_args()
    for name in arguments.only:
        for stage in arguments.stages:
            parts[name](stage)


if __name__ == "__main__":
    main()
