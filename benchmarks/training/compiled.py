"""Times each contender with its blocks compiled by inductor, in turns with itself uncompiled."""

import argparse
import dataclasses
import math

from contenders import all_contenders
from measuring import measure_in_turns
from workload import Workload

NAMES = ("floor", "zerocore 2", "zerocore 3", "FSDP2, resharded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=15)
    eager = Workload(**vars(parser.parse_args()), warm_up=3)
    workloads = eager, dataclasses.replace(eager, compiled=True)
    contenders = all_contenders()
    results = measure_in_turns([(contenders[name], each) for name in NAMES for each in workloads])

    print(f"{eager}\n\n| | Eager, ms | Compiled, ms | Speed-up |\n|---|--:|--:|--:|")
    for name, plain, compiled in zip(NAMES, results[::2], results[1::2], strict=True):
        before, after = 1000 * plain.step_seconds, 1000 * compiled.step_seconds
        print(f"| {name} | {before:.0f} | {after:.0f} | {before / after:.2f}x |")
        if not math.isclose(plain.loss, compiled.loss, rel_tol=1e-3):
            raise SystemExit(f"{name} reached {compiled.loss} compiled, and {plain.loss} eager.")


if __name__ == "__main__":
    main()
