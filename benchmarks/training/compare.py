"""Trains one GPT with zerocore and with its peers, and prints time and memory for each stage."""

import argparse
import dataclasses
import json
import math
import re
import statistics
from pathlib import Path

from contenders import STAGES, Contender, all_contenders
from measuring import Result, measure_in_turns
from workload import Workload

import zerocore


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Workload):
        kind = {"action": "store_true"} if field.type is bool else {"type": int}
        parser.add_argument(f"--{field.name}", default=field.default, **kind)
    parser.add_argument("--only", default="", help="a regular expression for the contenders' names")
    parser.add_argument("--stages", nargs="+", type=int, choices=STAGES, default=STAGES)
    parser.add_argument("--json", type=Path, help="also write a list of the tables here")
    return parser.parse_args()


def heats(only: str, stages: list[int]) -> list[dict[str, Contender]]:
    """The contenders that take turns. All stages' together would not fit a small machine."""
    chosen = {name: each for name, each in all_contenders().items() if re.search(only, name)}
    found = [{name: c for name, c in chosen.items() if stage in c.stages} for stage in stages]
    distinct: list[dict[str, Contender]] = []
    for index, heat in enumerate(found):
        others = [*distinct, *found[index + 1 :]]
        if heat and not any(heat.keys() <= other.keys() for other in others):
            distinct.append(heat)
    if not distinct:
        raise SystemExit(f"--only matches none of {', '.join(map(repr, all_contenders()))}.")
    return distinct


def speed_ups(name: str, results: dict[str, Result]) -> list[str]:
    """How much faster a zerocore row is than the best DeepSpeed of its stage, and than FSDP2."""
    stage = name.removeprefix("zerocore ")[0]
    peers = f"DeepSpeed {stage}", "FSDP2, resharded" if stage == "3" else "FSDP2, not resharded"
    cells = []
    for peer in peers:
        times = [each.step_seconds for other, each in results.items() if other.startswith(peer)]
        is_compared = times and name.startswith("zerocore")
        cells.append(f"{min(times) / results[name].step_seconds:.2f}x" if is_compared else "")
    return cells


def print_table(results: dict[str, Result], workload: Workload) -> None:
    columns = [
        "ms per step",
        "quartiles",
        "over the floor",
        "faster than DeepSpeed",
        "faster than FSDP2",
    ]
    columns += ["bytes per parameter per rank", "host rounds", "loss"]
    print(f"| | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    floor, elements = results.get("floor"), workload.parameters() * workload.ranks
    for name, result in results.items():
        in_rounds = result.rounds * result.round_seconds / result.step_seconds
        cells = [
            name,
            f"{result.step_seconds * 1000:.0f}",
            _quartiles(result.steps),
            f"{result.step_seconds / floor.step_seconds:.2f}x" if floor else "",
            *speed_ups(name, results),
            f"{result.memory / elements:.1f}",
            f"{in_rounds:.1%}" if in_rounds else "",
            "" if name == "floor" else f"{result.loss:.4f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _quartiles(seconds: tuple[float, ...]) -> str:
    if len(seconds) < 2:
        return ""
    low, _, high = statistics.quantiles(seconds, method="inclusive")
    return f"{low * 1000:.0f}-{high * 1000:.0f}"


def main() -> None:
    arguments = parse_arguments()
    workload = Workload(
        **{f.name: getattr(arguments, f.name) for f in dataclasses.fields(Workload)}
    )
    device = zerocore.get_accelerator().device_model()
    print(f"{workload}\n{workload.parameters():,} parameters on {device}", flush=True)
    tables: list[dict[str, Result]] = []
    for heat in heats(arguments.only, arguments.stages):
        results = measure_in_turns([(contender, workload) for contender in heat.values()])
        tables.append(dict(zip(heat, results, strict=True)))
        print()
        print_table(tables[-1], workload)
    if arguments.json:
        arguments.json.write_text(json.dumps(tables, default=vars))

    losses = [each.loss for table in tables for name, each in table.items() if name != "floor"]
    tolerance = 3e-2 if workload.bf16 else 1e-3
    if not all(math.isclose(loss, losses[0], rel_tol=tolerance) for loss in losses):
        raise SystemExit("The contenders did not reach the same loss.")


if __name__ == "__main__":
    main()
