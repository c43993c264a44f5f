"""Two small training runs with held-out text, for comparing optimizers by their loss."""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import nn

import zerocore
from examples.gpt.model import GPT, next_token_loss

MODEL = "distilbert/distilgpt2"


class Task(NamedTuple):
    model: nn.Module
    config: dict[str, Any]
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor]
    rows: torch.Tensor
    held_out: torch.Tensor
    steps: int

    def held_out_loss(self, engine: zerocore.Engine) -> float:
        with torch.no_grad():
            losses = [self.loss(engine, each.to(engine.device)) for each in self.held_out.chunk(8)]
        return statistics.mean(loss.item() for loss in losses)


def gpt(steps: int | None) -> Task:
    """The demo from scratch, with every tenth stretch of its text held out."""
    steps = steps or 450
    text = re.sub(r"[\s=*|+-]{2,}|\n", " ", " ".join(dict.fromkeys(topics.values())))
    codes = {character: code for code, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([codes[character] for character in text]).unfold(0, 490, 490)
    is_held_out = torch.arange(len(tokens)) % 10 == 0
    rows = tokens[~is_held_out].unfold(1, 49, 7).flatten(0, 1)
    config = json.loads((Path(__file__).parents[1] / "examples/gpt/config.json").read_text())
    config["scheduler"]["params"]["total_num_steps"] = max(steps, 21)
    model = GPT(len(codes), 48, width=128, depth=3, heads=4)
    return Task(model, config, next_token_loss, rows, tokens[is_held_out].view(-1, 49), steps)


def distilgpt2(steps: int | None) -> Task:
    """A fine-tune on Python's documentation, without dropout."""
    from transformers import AutoModelForCausalLM

    steps, rows = steps or 200, _sequences(32)
    schedule = {"warmup_num_steps": 2, "total_num_steps": steps, "warmup_max_lr": 1e-4}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": 2},
    }
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    return Task(model, config, lambda m, x: m(x, labels=x).loss, rows[64:], rows[:64], steps)


def _sequences(length: int) -> torch.Tensor:
    """The documentation's paragraphs, each once, as shuffled rows of tokens."""
    from transformers import AutoTokenizer

    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    encoded = AutoTokenizer.from_pretrained(MODEL)([f"{p}\n" for p in dict.fromkeys(paragraphs)])
    tokens = torch.tensor([token for paragraph in encoded["input_ids"] for token in paragraph])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


TASKS = {"gpt": gpt, "distilgpt2": distilgpt2}
