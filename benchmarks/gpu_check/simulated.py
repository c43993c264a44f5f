"""One rank's step time and memory in a large job that trains a Llama; see fake_cluster.py."""

import math
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

import zerocore
from benchmarks.gpu_check.findings import MEASURED, Finding, Job
from benchmarks.gpu_check.llama import Llama, Shape
from zerocore.comm.communicators import get_communicators

#: Trains on a batch, and returns the gradient's norm.
Step = Callable[[torch.Tensor], torch.Tensor]

SMALL = Shape(
    width=32, depth=2, head_width=8, shared_width=16, mlp_width=64, vocabulary=64, tokens=8
)
ADAMW = {"lr": 1e-5, "weight_decay": 0.1}
CLIPPING = 1.0


def ours(job: Job) -> Iterator[Finding]:
    step, channel, rounds = our_step(_shape(job)), get_communicators().world.channel, []

    def counted(tokens: torch.Tensor) -> torch.Tensor:
        before, norm = channel.rounds, step(tokens)
        rounds.append(channel.rounds - before)
        return norm

    figures = _measure(job, counted)
    yield Finding(MEASURED, f"{figures}, {rounds[-1]} host rounds a step")


def fsdp2(job: Job) -> Iterator[Finding]:
    yield Finding(MEASURED, _measure(job, fsdp2_step(_shape(job))))


def our_step(shape: Shape) -> Step:
    automatic = {  # What Trainer makes of "auto".
        "reduce_bucket_size": shape.width**2,
        "stage3_prefetch_bucket_size": int(0.9 * shape.width**2),
        "stage3_param_persistence_threshold": 10 * shape.width,
    }
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_clipping": CLIPPING,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, **automatic},
        "same_host_transport": False,
    }
    with zerocore.zero.Init(config=config):
        model = Llama(shape)
    engine, *_ = zerocore.initialize(model=model, config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        engine.backward(engine(tokens))
        engine.step()
        assert engine.was_step_applied(), "A step was skipped, so its time would be too short."
        return engine.get_global_grad_norm()

    return step


def fsdp2_step(shape: Shape) -> Step:
    from torch.distributed import device_mesh, fsdp  # Slow, and no other check needs them.

    device = zerocore.get_accelerator().device()
    with torch.device("meta"):
        model = Llama(shape)
    mesh = device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    # The last layers stay unsharded, since backward starts with them.
    for module in (model.embedding, *model.blocks):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    fsdp.fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    model.to_empty(device=device)
    for parameter in model.parameters():
        shard = parameter.detach().to_local()
        shard.fill_(1) if parameter.ndim == 1 else shard.normal_(std=0.01)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        model(tokens).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIPPING, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return norm.to_local()

    return step


def _shape(job: Job) -> Shape:
    return SMALL if job.is_small else Shape()


def _measure(job: Job, step: Step) -> str:
    accelerator, shape = zerocore.get_accelerator(), _shape(job)
    warm_up, timed = (1, 1) if job.is_small else (4, 5)
    seconds = []
    for index in range(warm_up + timed):
        tokens = torch.randint(shape.vocabulary, (1, shape.tokens + 1), device=accelerator.device())
        if index == warm_up:
            accelerator.reset_peak_memory_stats()
        accelerator.synchronize()
        started = time.perf_counter()
        norm = step(tokens)
        accelerator.synchronize()
        seconds.append(time.perf_counter() - started)
        assert 0 < norm.item() < math.inf, f"The gradient's norm is {norm.item()}."
    return (
        f"{1000 * statistics.median(seconds[warm_up:]):.0f} ms a step of {shape.tokens} tokens, "
        f"{accelerator.max_memory_allocated() / 2**30:.1f} GiB allocated at the peak and "
        f"{accelerator.max_memory_reserved() / 2**30:.1f} reserved"
    )
