"""Times handing a stage 3 model's weights to an inference engine, without shared memory."""

import argparse
import functools
import importlib.util
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from contenders import Contender, Step, all_contenders
from measuring import measure_in_turns
from workload import ADAMW, Workload


def one_by_one(library: Any, engine: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The loop that the RL frameworks have."""
    for name, parameter in engine.module.named_parameters():
        with library.zero.GatheredParameters([parameter]):
            yield name, parameter.data


def handing_over(workload: Workload, name: str, streams: bool) -> Step:
    """In place of a loss: the sum of the weights' last rows."""
    library, model = importlib.import_module(name), workload.model()
    library.utils.logger.setLevel(logging.ERROR)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    config |= {"same_host_transport": False} if name == "zerocore" else {}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine, *_ = library.initialize(model=model, optimizer=optimizer, config=config)

    def step(_: torch.Tensor) -> torch.Tensor:
        pairs = engine.stream_weights() if streams else one_by_one(library, engine)
        return torch.stack([weight[-1].sum() for _, weight in pairs]).sum()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=Workload.width)
    parser.add_argument("--depth", type=int, default=Workload.depth)
    parser.add_argument("--steps", type=int, default=15)
    workload, ours = Workload(**vars(parser.parse_args())), all_contenders()["zerocore 3"]
    way = functools.partial(functools.partial, handing_over)
    contenders = {
        "stream_weights": ours._replace(build=way(name="zerocore", streams=True)),
        "zerocore, one by one": ours._replace(build=way(name="zerocore", streams=False)),
    }
    if importlib.util.find_spec("deepspeed"):
        build = way(name="deepspeed", streams=False)
        contenders["DeepSpeed, one by one"] = Contender(build, "deepspeed")
    results = measure_in_turns([(each, workload) for each in contenders.values()])
    print(f"{workload}\n\n| | ms | Against the first |\n|---|--:|--:|")
    for name, result in zip(contenders, results, strict=True):
        seconds = result.step_seconds
        print(f"| {name} | {1000 * seconds:.0f} | {seconds / results[0].step_seconds:.2f}x |")
    if not all(math.isclose(each.loss, results[0].loss, rel_tol=1e-4) for each in results):
        raise SystemExit("The weights differ.")


if __name__ == "__main__":
    main()
