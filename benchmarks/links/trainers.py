"""The contenders' training steps. They use only zerocore's public API, to run on any checkout."""

import logging
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed import device_mesh, fsdp
from workload import ADAMW, CLIPPING, Workload, next_token_loss

import zerocore

Step = Callable[[torch.Tensor], torch.Tensor]


def computing_alone(workload: Workload) -> Step:
    """Forward and backward, with nothing sent and no update."""
    model = workload.model()

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = next_token_loss(model, tokens)
        loss.backward()
        model.zero_grad()
        return loss

    return step


def fsdp2(workload: Workload, stage: int) -> Step:
    model = workload.model()
    mesh = device_mesh.init_device_mesh("cpu", (workload.ranks,))
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=stage == 3)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = next_token_loss(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIPPING, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ours(workload: Workload, stage: int, bucket_per_block: bool) -> Step:
    zerocore.utils.logger.setLevel(logging.WARNING)
    model = workload.model()
    zero = {"stage": stage}
    if bucket_per_block:  # So small a model would otherwise be one bucket, and never resharded.
        block = sum(parameter.numel() for parameter in model.blocks[0].parameters())
        zero |= {"reduce_bucket_size": block, "allgather_bucket_size": block}
        zero |= {"stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": workload.rows,
        "gradient_clipping": CLIPPING,
        "zero_optimization": zero,
        "same_host_transport": False,
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    engine, *_ = zerocore.initialize(model=model, optimizer=optimizer, config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = next_token_loss(engine, tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step
