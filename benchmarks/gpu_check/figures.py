"""Figures from the planner and from the other benchmarks."""

import gc
import json
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import zerocore
from benchmarks import kernels, state_speed, zenflow
from benchmarks.gpu_check.findings import MEASURED, Finding, Job
from benchmarks.training.workload import Workload, next_token_loss
from tests.parity import PLACEMENTS

SMALL_GPT = {"width": 64, "depth": 2, "vocabulary": 64, "context": 16, "tokens": 16}
PLANNED_GPT = {"width": 1024, "depth": 12, "vocabulary": 8192, "context": 512, "tokens": 4096}
BILLION_GPT = {"width": 2048, "depth": 18, "vocabulary": 32768, "context": 1024, "tokens": 4096}
FSDP2_OF = {"zerocore 3": "FSDP2, resharded", "zerocore 2": "FSDP2, not resharded"}
COMPARE = Path(__file__).parents[1] / "training/compare.py"


class NextTokenLoss(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.gpt = workload.model()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return next_token_loss(self.gpt, tokens)


def planner(job: Job) -> Iterator[Finding]:
    workload = Workload(**SMALL_GPT if job.is_small else PLANNED_GPT)
    for stage, zero in PLACEMENTS[-1:] if job.is_small else PLACEMENTS:
        config = {
            "train_micro_batch_size_per_gpu": workload.rows,
            "optimizer": {"type": "AdamW"},
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, **zero},
        }
        with torch.device("meta"):
            model = NextTokenLoss(workload)
        inputs = [f"tokens={workload.context + 1}:int64"]
        planned = zerocore.memory.plan(model, inputs, config, ranks=job.gpus).device.total
        measured = _peak_memory(workload, config)
        sizes = f"{planned / 2**20:.0f} MiB planned, {measured / 2**20:.0f} MiB allocated"
        error = f"{planned / max(measured, 1) - 1:+.1%}"
        yield Finding(MEASURED, f"{error}: {sizes}", ", ".join([f"stage {stage}", *zero]))


def kernel_speed(job: Job) -> Iterator[Finding]:
    elements, rounds = (2**16, 1) if job.is_small else (2**28, 9)
    result = kernels.measure(zerocore.get_accelerator().device(), elements, 64, rounds)
    norm, copy, times = result["norm_gb_per_s"], result["copy_gb_per_s"], result["step_ms"]
    bandwidths = f"{norm / copy:.0%}: {norm:.0f} against {copy:.0f} GB/s"
    yield Finding(MEASURED, bandwidths, "the norm against a copy")
    speed_up = _speed_up(times["zerocore"], times["Torch"])
    yield Finding(MEASURED, speed_up, "norm, clip, Adam and bf16 copy against torch's")
    times = state_speed.measure("bf16, split master", elements, rounds)
    yield Finding(MEASURED, _speed_up(times["int8"], times["fp32"]), "8-bit moments against fp32")


def zenflow_speed(job: Job) -> Iterator[Finding]:
    """Synchronous offload gets every core, and ZenFlow divides the same ones."""
    sizes = "--layers 1 --width 16 --steps 4" if job.is_small else "--width 2048"
    turns = zenflow.measure(zenflow.parse_arguments([*sizes.split(), "--rounds", "1"]))
    ours, plain = turns[zenflow.OVERLAPPED][0], turns[zenflow.SYNCHRONOUS][0]
    speed_up = _speed_up(1000 * ours["step"], 1000 * plain["step"])
    limits = " and ".join(f"{each['step'] / each['limit']:.2f}x" for each in (ours, plain))
    yield Finding(MEASURED, f"{speed_up}, which are {limits} their limits")


def against_fsdp2(job: Job) -> Iterator[Finding]:
    # Each contender starts ranks of its own, which a rehearsal keeps few.
    sizes = SMALL_GPT | {"ranks": 1, "steps": 1} if job.is_small else BILLION_GPT | {"steps": 11}
    sizes, pairs = {"ranks": job.gpus} | sizes, list(FSDP2_OF.items())[: 1 if job.is_small else 2]
    names, output = "|".join(name for pair in pairs for name in pair), Path(job.folder, "compared")
    arguments = [f"--{name}={value}" for name, value in sizes.items()]
    arguments += ["--bf16", f"--only=^({names})$", f"--json={output}"]
    path = [str(COMPARE.parent), *sys.path]
    with mock.patch.multiple(sys, argv=[str(COMPARE), *arguments], path=path):
        runpy.run_path(str(COMPARE))["main"]()

    tables, gpt = json.loads(output.read_text()), Workload(**sizes).parameters()
    for name, peer in pairs:
        results = next(table for table in tables if name in table)
        ours, theirs = results[name], results[peer]
        speed_up = _speed_up(1000 * ours["step_seconds"], 1000 * theirs["step_seconds"])
        memory = f"{ours['memory'] / 2**30:.1f} against {theirs['memory'] / 2**30:.1f} GiB"
        detail = f"{gpt / 1e9:.2g}B parameters; {speed_up}; {memory} on all ranks"
        yield Finding(MEASURED, detail, f"{name} against {peer}")


def _peak_memory(workload: Workload, config: dict) -> int:
    """Of the second step, which has the optimizer's state from its start."""
    accelerator = zerocore.get_accelerator()
    gc.collect()
    before = accelerator.memory_allocated()
    with accelerator.device():
        model = NextTokenLoss(workload)
    engine, *_ = zerocore.initialize(model=model, config=config)
    tokens = workload.batch(engine.global_rank).to(engine.device)
    for _ in range(2):
        accelerator.reset_peak_memory_stats()
        engine.backward(engine(tokens))
        engine.step()
    peak = accelerator.max_memory_allocated() - before
    engine.destroy()
    return peak


def _speed_up(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.2f}x: {ours:.2f} against {theirs:.2f} ms"
