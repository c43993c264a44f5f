"""Held-out loss with ZenFlow against AdamW's, from scratch and in a fine-tune.

python -m benchmarks.zenflow_quality [--plot docs/zenflow.svg]
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import torch

import zerocore
from benchmarks.tasks import TASKS, Task

STEPS = {"gpt": 2000, "distilgpt2": 200}
TITLES = {"gpt": "The demo's GPT, from scratch", "distilgpt2": "Fine-tuning distilgpt2"}
BASELINE = "AdamW"
_ZENFLOW = {"topk_ratio": 0.1, "update_interval": 4, "overlap_step": True}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "ZenFlow": {"cpu_offload": True, "zenflow": _ZENFLOW},
    "no overlap": {"cpu_offload": True, "zenflow": _ZENFLOW | {"overlap_step": False}},
    "compensated": {"cpu_offload": True, "zenflow": _ZENFLOW | {"compensate_interval": True}},
}
EVALUATIONS = 4

Curve = list[tuple[int, float]]


def train(task: Task, optimizer: str) -> Curve:
    """The held-out loss after some of the steps. Only the last has the pending updates."""
    config = task.config | {"zero_optimization": {"stage": 2} | OPTIMIZERS[optimizer]}
    engine, *_ = zerocore.initialize(model=task.model, config=config)
    rows = task.rows[torch.randperm(len(task.rows))].to(engine.device)
    batches, curve = itertools.cycle(rows.split(engine.train_micro_batch_size_per_gpu())), []
    for step in range(1, task.steps + 1):
        engine.backward(task.loss(engine, next(batches)))
        engine.step()
        if step == task.steps:
            engine.flush()
        if (task.steps - step) % max(1, task.steps // EVALUATIONS) == 0:
            curve.append((step, task.held_out_loss(engine)))
    engine.destroy()
    return curve


def plot(curves: dict[str, Curve], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(ncols=len(TITLES), figsize=(9, 4), layout="constrained")
    for axes, (task, title) in zip(panels, TITLES.items(), strict=True):
        for run, curve in curves.items():
            its_task, optimizer, seed = run.split("/")
            if its_task == task:
                style = f"C{list(OPTIMIZERS).index(optimizer)}o" + ("-" if seed == "0" else "--")
                axes.plot(*zip(*curve, strict=True), style, label=f"{optimizer}, seed {seed}")
        axes.set(xlabel="Step", ylabel="Held-out loss", title=title)
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=[*OPTIMIZERS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}")
    parser.add_argument("--json", type=Path, help="keeps the curves; a run in it is not repeated")
    parser.add_argument("--plot", help="a file for the picture; needs matplotlib")
    options = parser.parse_args()

    kept = options.json
    curves: dict[str, Curve] = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for task, seed, name in itertools.product(options.tasks, options.seeds, options.optimizers):
        if (run := f"{task}/{name}/{seed}") not in curves:
            torch.manual_seed(seed)
            curves[run] = train(TASKS[task](options.steps or STEPS[task]), name)
            if kept:
                kept.write_text(json.dumps(curves))
        loss, baseline = curves[run][-1][1], curves.get(f"{task}/{BASELINE}/{seed}")
        change = f"{loss / baseline[-1][1] - 1:+.2%}" if baseline else ""
        print(f"{task:11} seed {seed}  {name:13}{loss:.4f}  {change}", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
