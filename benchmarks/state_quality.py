"""Held-out loss with Adam's state in fewer bytes, against fp32 state, training in bf16.

python -m benchmarks.state_quality gpt|distilgpt2 [--states int8 bf16 ...] [--seeds N]
"""

import argparse
import statistics
from typing import Any

import torch

import zerocore
from benchmarks.tasks import TASKS, Task

_NO_MASTER = {"enabled": True, "bf16_master_weights_and_grads": True}
_INT8 = {"data_types": {"optimizer_state_dtype": "int8"}}
STATES: dict[str, dict[str, Any]] = {
    "fp32": {},
    "int8": _INT8,
    "bf16": {"bf16": _NO_MASTER | {"bf16_optimizer_states": True}},
    "int8-no-master": _INT8 | {"bf16": _NO_MASTER},
}


def held_out_loss(task: Task, overrides: dict[str, Any]) -> float:
    engine, *_ = zerocore.initialize(model=task.model, config=task.config | overrides)
    rows = task.rows[torch.randperm(len(task.rows))].to(engine.device)
    batches = rows.split(engine.train_micro_batch_size_per_gpu())
    for step in range(task.steps):
        engine.backward(task.loss(engine, batches[step % len(batches)]))
        engine.step()
    loss = task.held_out_loss(engine)
    engine.destroy()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--states", nargs="+", choices=list(STATES)[1:], default=["int8"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="default: 450 for gpt, 200 for distilgpt2")
    parser.add_argument("--fp32", action="store_true", help="for a CPU that is slow in bf16")
    options = parser.parse_args()

    losses: dict[str, list[float]] = {name: [] for name in ("fp32", *options.states)}
    for seed in range(options.seeds):
        for name, results in losses.items():
            torch.manual_seed(seed)
            overrides = {"bf16": {"enabled": not options.fp32}} | STATES[name]
            results.append(held_out_loss(TASKS[options.task](options.steps), overrides))
            change = results[-1] / losses["fp32"][-1] - 1
            print(f"seed {seed}  {name:15}{results[-1]:.4f}  {change:+.2%}", flush=True)
    for name, results in losses.items():
        mean = statistics.mean(results)
        print(f"mean    {name:15}{mean:.4f}  {mean / statistics.mean(losses['fp32']) - 1:+.2%}")


if __name__ == "__main__":
    main()
