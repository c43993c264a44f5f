"""Held-out loss with Adam's state in fewer bytes, against fp32 state, training in bf16.

python -m benchmarks.state_quality gpt|distilgpt2 [--states int8 bf16 ...] [--seeds N]
"""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import nn

import zerocore
from examples.gpt.model import GPT, next_token_loss

_NO_MASTER = {"enabled": True, "bf16_master_weights_and_grads": True}
_INT8 = {"data_types": {"optimizer_state_dtype": "int8"}}
STATES: dict[str, dict[str, Any]] = {
    "fp32": {},
    "int8": _INT8,
    "bf16": {"bf16": _NO_MASTER | {"bf16_optimizer_states": True}},
    "int8-no-master": _INT8 | {"bf16": _NO_MASTER},
}


class Task(NamedTuple):
    model: nn.Module
    config: dict[str, Any]
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor]
    rows: torch.Tensor
    held_out: torch.Tensor
    steps: int


def gpt(steps: int | None) -> Task:
    """The demo from scratch, with every tenth stretch of its text held out."""
    steps = steps or 450
    text = re.sub(r"[\s=*|+-]{2,}|\n", " ", " ".join(dict.fromkeys(topics.values())))
    codes = {character: code for code, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([codes[character] for character in text]).unfold(0, 490, 490)
    is_held_out = torch.arange(len(tokens)) % 10 == 0
    rows = tokens[~is_held_out].unfold(1, 49, 7).flatten(0, 1)
    config = json.loads((Path(__file__).parents[1] / "examples/gpt/config.json").read_text())
    config["scheduler"]["params"]["total_num_steps"] = max(steps, 21)
    model = GPT(len(codes), 48, width=128, depth=3, heads=4)
    return Task(model, config, next_token_loss, rows, tokens[is_held_out].view(-1, 49), steps)


def distilgpt2(steps: int | None) -> Task:
    """The fine-tune of zenflow_quality.py, without dropout."""
    from transformers import AutoModelForCausalLM

    from benchmarks.zenflow_quality import MODEL, sequences

    steps, rows = steps or 200, sequences(32)
    schedule = {"warmup_num_steps": 2, "total_num_steps": steps, "warmup_max_lr": 1e-4}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": 2},
    }
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    return Task(model, config, lambda m, x: m(x, labels=x).loss, rows[64:], rows[:64], steps)


def held_out_loss(task: Task, overrides: dict[str, Any]) -> float:
    engine, *_ = zerocore.initialize(model=task.model, config=task.config | overrides)
    rows = task.rows[torch.randperm(len(task.rows))].to(engine.device)
    batches = rows.split(engine.train_micro_batch_size_per_gpu())
    for step in range(task.steps):
        engine.backward(task.loss(engine, batches[step % len(batches)]))
        engine.step()
    with torch.no_grad():
        losses = [task.loss(engine, each.to(engine.device)) for each in task.held_out.chunk(8)]
    engine.destroy()
    return statistics.mean(loss.item() for loss in losses)


def main() -> None:
    tasks = {"gpt": gpt, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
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
            results.append(held_out_loss(tasks[options.task](options.steps), overrides))
            change = results[-1] / losses["fp32"][-1] - 1
            print(f"seed {seed}  {name:15}{results[-1]:.4f}  {change:+.2%}", flush=True)
    for name, results in losses.items():
        mean = statistics.mean(results)
        print(f"mean    {name:15}{mean:.4f}  {mean / statistics.mean(losses['fp32']) - 1:+.2%}")


if __name__ == "__main__":
    main()
