"""The model, data and optimizer settings that every contender trains with."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

_GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt/model.py"))
next_token_loss = _GPT["next_token_loss"]

ADAMW = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
CLIPPING = 1.0


@dataclass(frozen=True)
class Workload:
    width: int = 512
    depth: int = 12
    vocabulary: int = 4096
    context: int = 64
    tokens: int = 64  # For each rank and step.
    accumulation: int = 1  # Micro-batches in a step, for zerocore and DeepSpeed only.
    bf16: bool = False
    compiled: bool = False  # Block by block.
    ranks: int = 2
    warm_up: int = 2
    steps: int = 31  # Timed.

    @property
    def rows(self) -> int:
        return max(1, self.tokens // self.context)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        heads = max(1, self.width // 64)
        model = _GPT["GPT"](self.vocabulary, self.context, self.width, self.depth, heads)
        for block in model.blocks if self.compiled else ():
            block.compile()
        return model

    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self.model().parameters())

    def batch(self, rank: int) -> torch.Tensor:
        """The same at every step, so that the loss falls fast and shows any wrong update."""
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(self.vocabulary, (self.rows, self.context + 1), generator=generator)
