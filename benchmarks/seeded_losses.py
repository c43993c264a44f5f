"""Prints the bits of losses, norms and weights for many configs, to compare two checkouts by diff.

zerocore --num_gpus 4 benchmarks/seeded_losses.py > after.txt
"""

import hashlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zerocore

STEPS = 4
STATE, WEIGHTS = {"offload_optimizer": {"device": "cpu"}}, {"offload_param": {"device": "cpu"}}
ZENFLOW = {"zenflow": {"topk_ratio": 0.25, "update_interval": 2, "overlap_step": True}}
PLACEMENTS = [
    *({"stage": stage} for stage in range(4)),
    *({"stage": stage} | STATE for stage in (1, 2, 3)),
    {"stage": 3} | WEIGHTS,
    {"stage": 3} | STATE | WEIGHTS,
    {"stage": 3, "zero_hpz_partition_size": 2},
    {"stage": 2} | STATE | ZENFLOW,
    {"stage": 3} | STATE | WEIGHTS | ZENFLOW,
]
PRECISIONS = [{}, {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 64}}]


class Model(nn.Module):
    """It has frozen, tied and rank-local weights, and each rank skips another block."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(2200, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 45), nn.GELU(), nn.Linear(45, 32))
            for _ in range(4)
        )
        self.blocks[1][1].requires_grad_(False)
        self.own = zerocore.mark_local(nn.Linear(32, 32))
        self.head = nn.Linear(32, 2200, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens: torch.Tensor, skipped: int) -> torch.Tensor:
        x = self.table(tokens)
        for index, block in enumerate(self.blocks):
            x = x if index == skipped else x + block(x)
        return nn.functional.cross_entropy(self.head(self.own(x)).float() / 8, tokens.roll(1))


def configs() -> Iterator[dict[str, Any]]:
    sizes = {"reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 40}
    cases = itertools.product(PLACEMENTS, PRECISIONS, (True, False))
    for index, (zero, precision, same_host) in enumerate(cases):
        is_sgd = index % 5 == 0 and "zenflow" not in zero
        params = {"lr": 0.01} | ({"momentum": 0.9} if is_sgd else {})
        yield precision | {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_accumulation_steps": 1 + (index % 4 in (1, 2)),
            "optimizer": {"type": "SGD" if is_sgd else "AdamW", "params": params},
            "same_host_transport": same_host,
            "zero_optimization": sizes | zero,
        }


def train(config: dict[str, Any]) -> str:
    torch.manual_seed(0)
    engine, *_ = zerocore.initialize(model=Model(), config=config)
    generator, values = torch.Generator().manual_seed(dist.get_rank()), []
    for index in range(STEPS * engine.gradient_accumulation_steps()):
        tokens = torch.randint(2200, (8,), generator=generator).to(engine.device)
        values.append(engine.backward(engine(tokens, (index + dist.get_rank()) % 6)).item())
        engine.step()
    digest = hashlib.sha256()
    for parameter in engine.parameters():
        if parameter.requires_grad:
            digest.update(zerocore.utils.safe_get_full_fp32_param(parameter).cpu().numpy())
    values.append(engine.get_global_grad_norm().item())
    engine.destroy()
    return " ".join([*map(float.hex, values), digest.hexdigest()[:16]])


def main() -> None:
    torch.set_num_threads(1)
    zerocore.init_distributed()
    zerocore.utils.logger.setLevel(logging.ERROR)
    for config in configs():
        results: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(results, train(config))
        if dist.get_rank() == 0:
            print(config, *results, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
