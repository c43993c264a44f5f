"""The training steps that differ from those of benchmarks/training."""

import logging

import torch
from contenders import Step
from workload import ADAMW, CLIPPING, Workload, next_token_loss

import zerocore


def computing_alone(workload: Workload) -> Step:
    """Forward and backward, with nothing sent and no update."""
    model = workload.model()

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = next_token_loss(model, tokens)
        loss.backward()
        model.zero_grad()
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
