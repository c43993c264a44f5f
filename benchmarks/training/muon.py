"""Times the config's Muon against DeepSpeed's, and counts each rank's share of its arithmetic."""

import argparse
import dataclasses
import functools
import importlib.util
import logging
import math
from typing import Any

import torch
import torch.distributed as dist
from contenders import STAGES, Contender, Step, all_contenders
from measuring import measure_in_turns
from torch.utils.flop_counter import FlopCounterMode
from workload import Workload, next_token_loss


def build_engine(workload: Workload, library: str, stage: int) -> Any:
    module, model = importlib.import_module(library), workload.model()
    module.utils.logger.setLevel(logging.ERROR)
    config = {
        "train_micro_batch_size_per_gpu": workload.rows,
        "gradient_clipping": 0,  # DeepSpeed would clip the orthogonal update, not the gradient.
        "optimizer": {"type": "Muon", "params": {"muon_lr": 1e-3, "adam_lr": 1e-4}},
        # DeepSpeed's Muon needs the second key at stage 3.
        "zero_optimization": {"stage": stage, "reduce_scatter": stage < 3},
    }
    return module.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def training(workload: Workload, library: str, stage: int) -> Step:
    engine = build_engine(workload, library, stage)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = next_token_loss(engine, tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def counting(workload: Workload) -> Step:
    """In place of a loss: the busiest rank's matrix products in `step`, over the ranks' mean."""
    engine = build_engine(workload, "zerocore", stage=2)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        engine.backward(next_token_loss(engine, tokens))
        with FlopCounterMode(display=False) as counter:
            engine.step()
        counts = torch.zeros(workload.ranks, dtype=torch.float64, device=tokens.device)
        counts[dist.get_rank()] = counter.get_total_flops()
        dist.all_reduce(counts)
        return counts.max() / counts.mean()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=Workload.width)
    parser.add_argument("--depth", type=int, default=Workload.depth)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--stages", nargs="+", type=int, choices=STAGES, default=(2, 3))
    arguments = vars(parser.parse_args())
    stages, workload = arguments.pop("stages"), Workload(**arguments, warm_up=1)
    ours = all_contenders()["zerocore 2"]

    four = dataclasses.replace(workload, ranks=4, steps=1)
    (counted,) = measure_in_turns([(ours._replace(build=counting), four)])
    print(f"{workload}\nThe busiest of 4 ranks does {counted.loss:.3f}x its share of the products.")
    print("\n| Stage | Library | ms per step | Against zerocore | Loss |\n|--:|---|--:|--:|--:|")
    contenders = {"zerocore": ours}
    if importlib.util.find_spec("deepspeed"):
        contenders["deepspeed"] = Contender(training, "deepspeed")
    for stage in stages:
        heat = [
            (each._replace(build=functools.partial(training, library=name, stage=stage)), workload)
            for name, each in contenders.items()
        ]
        results = measure_in_turns(heat)
        for name, result in zip(contenders, results, strict=True):
            seconds, ratio = result.step_seconds, result.step_seconds / results[0].step_seconds
            print(f"| {stage} | {name} | {1000 * seconds:.0f} | {ratio:.2f}x | {result.loss:.4f} |")
        if not math.isclose(results[0].loss, results[-1].loss, rel_tol=1e-2):
            raise SystemExit("The libraries did not reach the same loss.")


if __name__ == "__main__":
    main()
