"""Each way of training the workload: a function from the workload to its training step."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import device_mesh, fsdp
from workload import ADAMW, CLIPPING, Workload, next_token_loss

import zerocore
from zerocore.launcher.ranks import HOST_ALLOCATOR

Step = Callable[[torch.Tensor], torch.Tensor]
STAGES = (1, 2, 3)
_SMALL_BUCKET = 5_000_000


class Contender(NamedTuple):
    build: Callable[[Workload], Step]
    imports: str = "torch"  # Loaded before the memory baseline is taken.
    stages: tuple[int, ...] = STAGES  # Those whose table it is in.
    environment: Mapping[str, str] = {}  # What its launcher would add to the benchmark's own.


def _on_device(workload: Workload) -> nn.Module:
    dtype = torch.bfloat16 if workload.bf16 else torch.float32
    return workload.model().to(zerocore.get_accelerator().device(), dtype)


def floor(workload: Workload) -> Step:
    """Forward and backward alone. It gets zerocore's allocator settings, which speed it up."""
    zerocore.get_accelerator().cache_freed_memory()
    model = _on_device(workload)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = next_token_loss(model, tokens)
        loss.backward()
        model.zero_grad()
        return loss

    return step


def _torch_loop(model: nn.Module, autocast: bool = False) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = next_token_loss(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIPPING, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp(workload: Workload) -> Step:
    model = workload.model().to(zerocore.get_accelerator().device())
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _torch_loop(wrapped, autocast=workload.bf16)


def fsdp2(workload: Workload, reshard: bool) -> Step:
    model = workload.model()
    mesh = device_mesh.init_device_mesh(zerocore.get_accelerator().name, (workload.ranks,))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16 if workload.bf16 else None)
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy)
    return _torch_loop(model)


def _engine_loop(library: Any, workload: Workload, zero: dict[str, Any], **options: Any) -> Step:
    model = workload.model()
    config = {
        "train_micro_batch_size_per_gpu": workload.rows,
        "gradient_accumulation_steps": workload.accumulation,
        "gradient_clipping": CLIPPING,
        "bf16": {"enabled": workload.bf16},
        "zero_optimization": zero,
        **options,
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    engine, *_ = library.initialize(model=model, optimizer=optimizer, config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        for _ in range(workload.accumulation):
            loss = next_token_loss(engine, tokens)
            engine.backward(loss)
            engine.step()
        return loss

    return step


def ours(workload: Workload, stage: int, same_host: bool = True) -> Step:
    zerocore.utils.logger.setLevel(logging.WARNING)
    return _engine_loop(zerocore, workload, {"stage": stage}, same_host_transport=same_host)


def deepspeed(workload: Workload, stage: int, small_buckets: bool) -> Step:
    library = importlib.import_module("deepspeed")
    library.utils.logger.setLevel(logging.ERROR)
    sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    zero = {"stage": stage} | dict.fromkeys(sizes if small_buckets else (), _SMALL_BUCKET)
    return _engine_loop(library, workload, zero)


def all_contenders() -> dict[str, Contender]:
    """By name. DeepSpeed is among them if it is installed."""
    partial, engine = functools.partial, "zerocore.engine.initialize"
    launched = HOST_ALLOCATOR if zerocore.get_accelerator().name == "cpu" else {}
    found = {"floor": Contender(floor, environment=launched)}
    for stage in STAGES:
        for suffix, same_host in (("", True), (", no same-host transport", False)):
            build = partial(ours, stage=stage, same_host=same_host)
            found[f"zerocore {stage}{suffix}"] = Contender(build, engine, (stage,), launched)
    found["DDP"] = Contender(ddp, stages=(1,))
    found["FSDP2, not resharded"] = Contender(partial(fsdp2, reshard=False), stages=(1, 2))
    found["FSDP2, resharded"] = Contender(partial(fsdp2, reshard=True), stages=(3,))
    for stage in STAGES if importlib.util.find_spec("deepspeed") else ():
        for size in ("default", "small"):
            build = partial(deepspeed, stage=stage, small_buckets=size == "small")
            found[f"DeepSpeed {stage}, {size} buckets"] = Contender(build, "deepspeed", (stage,))
    return found
