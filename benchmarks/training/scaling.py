"""How zerocore's costs grow with parameters, with the number of tensors, and with time."""

import argparse
import dataclasses

from contenders import STAGES, all_contenders
from measuring import measure
from workload import Workload

_TENSORS_IN_A_BLOCK = 12


def parameters(stage: int) -> None:
    for workload in (Workload(steps=3), Workload(width=1024, depth=33, warm_up=2, steps=3)):
        result, count = (
            measure(all_contenders()[f"zerocore {stage}"], workload),
            workload.parameters(),
        )
        print(
            f"stage {stage}, {count / 1e6:.0f}M parameters: "
            f"{result.step_seconds / count * 1e9:.1f} ns a step and "
            f"{result.memory / count / workload.ranks:.1f} bytes for each"
        )


def tensors(stage: int) -> None:
    for count in (1000, 5000):
        workload = Workload(width=16, depth=count // _TENSORS_IN_A_BLOCK, vocabulary=64, steps=3)
        result = measure(all_contenders()[f"zerocore {stage}"], workload)
        print(
            f"stage {stage}, {count} tensors: {result.start_seconds / count * 1e6:.0f} µs to start "
            f"and {result.step_seconds / count * 1e6:.0f} µs a step for each"
        )


def steps(stage: int) -> None:
    workload = Workload(width=192, depth=2, vocabulary=1024, context=8, tokens=8)
    workload = dataclasses.replace(workload, warm_up=20, steps=1000)
    result = measure(all_contenders()[f"zerocore {stage}"], workload)
    print(
        f"stage {stage}, {workload.steps} steps: memory changed by {result.growth / 2**20:+.1f} "
        f"of {result.memory / 2**20:.0f} MiB"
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
