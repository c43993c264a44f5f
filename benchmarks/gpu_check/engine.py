"""The engine against plain PyTorch and ZenFlow's serial reference, on every rank."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from benchmarks.gpu_check.cases import run_cases
from benchmarks.gpu_check.findings import PASSED, Finding, Job
from tests import parity as plain
from tests.zenflow import running as zenflow
from zerocore import get_accelerator
from zerocore.comm import collectives as group

POISONS = {3: math.inf, 4: math.nan}  # By step.


def collectives(job: Job) -> Iterator[Finding]:
    """The backend by itself, so that its faults can be told from the engine's."""
    device, rank, size = get_accelerator().device(), dist.get_rank(), dist.get_world_size()
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        expected = (torch.arange(16 * size, device=device) % 29).to(dtype)
        whole, own = torch.zeros_like(expected), slice(16 * rank, 16 * (rank + 1))
        whole[own] = expected[own]
        summed, part = whole.clone(), torch.empty_like(whole[own])
        group.reduce_scatter_single(part, summed, async_op=True).wait()
        dist.all_reduce(summed, async_op=True).wait()
        group.all_gather_single(
            group.as_bytes(whole), group.as_bytes(whole[own]), async_op=True
        ).wait()
        assert_close((part, summed, whole), (expected[own], expected, expected), **zenflow.EXACT)
    yield Finding(PASSED, f"{dist.get_backend()} on {size} rank(s)")


def parity(job: Job, width: int = 4096, is_brief: bool = False) -> Iterator[Finding]:
    """Every stage and offload, with each variant or, if brief, with one."""
    device, width = get_accelerator().device(), 32 if job.is_small else width
    ballast = torch.ones((32, 32) if job.is_small else (4096, 4096), device=device)

    def loss_of(model: nn.Module, rank: int, index: int) -> torch.Tensor:
        inputs = plain.batch(rank, index)
        ballast @ ballast  # With the device behind the host, a missing wait has a chance to show.
        return model(inputs).square().mean()

    def small() -> nn.Module:
        with device:
            return plain.Net()

    def wide() -> nn.Module:
        sizes = itertools.pairwise((8, width, width, width, 3))
        layers = (nn.Sequential(nn.Linear(*each, device=device), nn.Tanh()) for each in sizes)
        return nn.Sequential(*layers)

    # The last is `same_host_transport`: rounds go through pipes on one host, and gloo on several.
    variants = [
        (small, plain.sgd, 2, True),
        (small, plain.adamw, 1, False),
        (wide, _gentle_adamw, 2, True),
    ]
    chosen = itertools.product(plain.PLACEMENTS, variants)
    if is_brief or job.is_small:  # Stage 3 comes fourth, and gets the variant with `zero.Init`.
        chosen = zip(plain.PLACEMENTS, itertools.cycle(variants[1:] + variants[:1]))
    cases = {}
    for (stage, zero), (model, optimizer, gas, same_host) in chosen:
        config = plain.config_for(stage, gas, zero, same_host_transport=same_host)
        cases[_name(config, model.__name__, optimizer.__name__)] = partial(
            plain.check_parity, model, config, loss_of, optimizer, init=stage == 3 and gas == 1
        )
    run_cases(cases)
    yield Finding(PASSED, f"{len(cases)} runs, over stages and offload")


def overflow_matrix(job: Job) -> Iterator[Finding]:
    """Good steps, and an Inf and a NaN on the last rank alone."""
    placements = [plain.config_for(stage, zero=zero) for stage, zero in plain.PLACEMENTS]
    placements += [zenflow.zenflow_config(*placement) for placement in zenflow.PLACEMENTS]
    matrix = itertools.product(placements, zenflow.PRECISIONS, (0, 1))
    cases = {}
    for placement, precision, clipping in _some(job, matrix, every=13):
        config = placement | zenflow.PRECISIONS[precision] | {"gradient_clipping": clipping}
        cases[_name(config, precision, f"clipping {clipping}")] = partial(
            _train_through_overflows, config, applies_them=precision == "bf16-opt-out"
        )
    with get_accelerator().device():
        run_cases(cases)
    detail = f"{len(cases)} runs, over stages, offload, ZenFlow, precisions and clipping"
    yield Finding(PASSED, detail)


def checkpoint(job: Job) -> Iterator[Finding]:
    configs = [plain.config_for(stage, zero=zero) for stage, zero in plain.PLACEMENTS]
    configs.append(plain.config_for(3, data_types={"optimizer_state_dtype": "int8"}))
    cases = {
        _name(config): partial(_save_and_resume, config, Path(job.folder, f"checkpoint{index}"))
        for index, config in enumerate(_some(job, [*configs, zenflow.zenflow_config()], every=9))
    }
    run_cases(cases)
    yield Finding(PASSED, f"{len(cases)} runs, each with a background save")


def _some(job: Job, cases: Iterable, every: int) -> list:
    return list(cases)[:: every if job.is_small else 1]


def _name(config: dict, *others: str) -> str:
    zero = config["zero_optimization"]
    features = [key for key in ("offload_optimizer", "offload_param", "zenflow") if key in zero]
    features += config.get("data_types", {}).values()
    return ", ".join([f"stage {zero['stage']}", *features, *others])


def _save_and_resume(config: dict, folder: Path) -> None:
    model, config = plain.seeded(plain.Net), config | zenflow.PRECISIONS["bf16"]
    with plain.engine_for(model, config, plain.adamw) as engine:
        plain.train_engine(engine, plain.plain_loss, steps=4)
        saving = engine.save_checkpoint(folder, async_save=True)
        expected = plain.train_engine(engine, plain.plain_loss, steps=3, first_step=4)
        saving.wait()
        engine.load_checkpoint(folder)
        resumed = plain.train_engine(engine, plain.plain_loss, steps=3, first_step=4)
        assert_close(resumed, expected, **zenflow.EXACT)


def _gentle_adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, eps=1e-3)


def _train_through_overflows(config: dict, applies_them: bool) -> None:
    # A ZenFlow that never ends its warm-up is plain Adam.
    endless_warm_up = zenflow.SETTINGS | {"full_warm_up_rounds": math.inf}
    as_zenflow = {"zero_optimization": {"zenflow": endless_warm_up} | config["zero_optimization"]}
    model = zenflow.Probe()
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    with zenflow.probe_engine(config, model) as engine:
        pair = zenflow.Pair(engine, config | as_zenflow, start)
        for step in range(14 if "zenflow" in config["zero_optimization"] else 6):
            mean = zenflow.gradients_at(step)
            own = zenflow.share_of(mean)
            if step in POISONS:
                is_last = dist.get_rank() == dist.get_world_size() - 1
                for gradients in (mean, own) if is_last else (mean,):
                    gradients["wide"][3, step] = POISONS[step]
            if is_applied := applies_them or step not in POISONS:
                pair.step_reference(mean)
            engine.backward(engine(own))
            engine.step()
            assert engine.was_step_applied() == is_applied
            norm = torch.cat([each.flatten() for each in mean.values()]).norm()
            assert_close(engine.get_global_grad_norm(), norm, equal_nan=True)
            pair.assert_same_weights()
        pair.flush()
