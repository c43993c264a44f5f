"""What the replayed projects train, and the same training in plain PyTorch."""

import torch
import torch.distributed as dist

from tests.compat.clients import common

ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}


def loss_of(model, index, rank=None):
    """The loss on a rank's micro-batch."""
    seed = 100 * index + (dist.get_rank() if rank is None else rank)
    tokens = torch.tensor([row["input_ids"] for row in common.token_rows(2, seed)])
    tokens = tokens.to(next(model.parameters()).device)
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def schedule_for(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


def train(folder, steps=4, accumulation=1):
    """The weights after one process has run all ranks' micro-batches, clipping at 1."""
    model = common.load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    schedule, size = schedule_for(optimizer), dist.get_world_size()
    for step in range(steps):
        for index in range(step * accumulation, (step + 1) * accumulation):
            for rank in range(size):
                (loss_of(model, index, rank) / size / accumulation).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1, "clipping must matter"
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
