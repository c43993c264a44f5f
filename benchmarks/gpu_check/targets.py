"""The benchmarks and the planner, against their targets."""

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
from benchmarks import kernels, zenflow
from benchmarks.gpu_check.findings import Finding, Job
from benchmarks.training.workload import Workload, next_token_loss
from tests.parity import PLACEMENTS

PLANNER_TOLERANCE = 0.1
ZENFLOW_SPEED_UP = 3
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
        planned = zerocore.memory.plan(model, inputs, config, ranks=job.ranks).device.total
        measured = _peak_memory(workload, config)
        yield job.target(
            f"planner within {PLANNER_TOLERANCE:.0%}, {', '.join([f'stage {stage}', *zero])}",
            abs(planned - measured) <= PLANNER_TOLERANCE * measured,
            f"{planned / 2**20:.0f} MiB planned, {measured / 2**20:.0f} MiB allocated",
        )


def kernel_speed(job: Job) -> Iterator[Finding]:
    elements, rounds = (2**16, 1) if job.is_small else (2**28, 9)
    result = kernels.measure(zerocore.get_accelerator().device(), elements, 64, rounds)
    norm, copy, times = result["norm_gb_per_s"], result["copy_gb_per_s"], result["step_ms"]
    yield job.target(
        f"norm at {kernels.TARGET_SHARE_OF_COPY:.0%} of copy bandwidth",
        norm >= kernels.TARGET_SHARE_OF_COPY * copy,
        f"{norm / copy:.0%}: {norm:.0f} against {copy:.0f} GB/s",
    )
    yield job.target(
        f"norm, clip, Adam and bf16 copy {kernels.TARGET_SPEED_UP}x as fast as torch's",
        result["speed_up"]["Torch"] >= kernels.TARGET_SPEED_UP,
        _speed_up(times["zerocore"], times["Torch"]),
    )


def zenflow_speed(job: Job) -> Iterator[Finding]:
    """Synchronous offload gets every core, and ZenFlow divides the same ones."""
    sizes = "--layers 1 --width 16 --windows 1" if job.is_small else "--width 2048 --tokens 256"
    options = zenflow.parse_arguments([*sizes.split(), "--bf16"])
    torch.set_num_threads(zerocore.get_accelerator().usable_cores())
    ours, plain = (zenflow.measure(n, options) for n in (zenflow.OVERLAPPED, zenflow.SYNCHRONOUS))
    yield job.target(
        f"ZenFlow {ZENFLOW_SPEED_UP}x as fast as synchronous offload",
        plain["step"] >= ZENFLOW_SPEED_UP * ours["step"],
        f"{_speed_up(1000 * ours['step'], 1000 * plain['step'])}, of which the host's Adam takes "
        f"{plain['waiting'] / plain['step']:.0%}",
    )


def against_fsdp2(job: Job) -> Iterator[Finding]:
    # Each contender starts ranks of its own, which a rehearsal keeps few.
    sizes = SMALL_GPT | {"ranks": 1, "steps": 1} if job.is_small else BILLION_GPT
    sizes, pairs = {"ranks": job.ranks} | sizes, list(FSDP2_OF.items())[: 1 if job.is_small else 2]
    names, output = "|".join(name for pair in pairs for name in pair), Path(job.folder, "compared")
    arguments = [f"--{name}={value}" for name, value in sizes.items()]
    arguments += ["--bf16", f"--only=^({names})$", f"--json={output}"]
    path = [str(COMPARE.parent), *sys.path]
    with mock.patch.multiple(sys, argv=[str(COMPARE), *arguments], path=path):
        runpy.run_path(str(COMPARE))["main"]()

    tables, gpt = json.loads(output.read_text()), Workload(**sizes).parameters()
    for name, peer in pairs:
        results = next(table for table in tables if name in table)
        ours, theirs, case = results[name], results[peer], f"{name} against {peer}"
        yield job.target(
            f"{gpt / 1e9:.1f}B GPT no slower, {case}",
            ours["step_seconds"] <= theirs["step_seconds"],
            _speed_up(1000 * ours["step_seconds"], 1000 * theirs["step_seconds"]),
        )
        yield job.target(
            f"{gpt / 1e9:.1f}B GPT in no more memory, {case}",
            ours["memory"] <= theirs["memory"],
            f"{ours['memory'] / 2**30:.1f} against {theirs['memory'] / 2**30:.1f} GiB on all ranks",
        )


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
