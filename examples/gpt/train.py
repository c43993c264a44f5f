"""Trains a small character-level GPT, and prints some text that it writes.

zerocore --num_gpus 2 examples/gpt/train.py --deepspeed_config examples/gpt/config.json
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from model import GPT, next_token_loss
from rich.console import Console
from rich.panel import Panel
from rich.progress import Progress
from rich.text import Text

import zerocore
from zerocore.data import RepeatingLoader

CONTEXT = 48
STEPS_PER_LINE = 25


def parse_arguments() -> argparse.Namespace:
    parser = zerocore.add_config_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--data", type=Path, help="UTF-8 text; by default Python's documentation")
    parser.add_argument("--steps", type=int, default=450)
    parser.add_argument("--local_rank", type=int, help="set by the launcher")
    return parser.parse_args()


def read_text(path: Path | None) -> str:
    if path is None:
        # Its tables and indentation would use up a small model.
        return re.sub(r"[\s=*|+-]{2,}|\n", " ", " ".join(dict.fromkeys(topics.values())))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"--data needs a UTF-8 text file: {error}") from None
    if len(text) < 10 * CONTEXT:
        raise SystemExit(f"{path} has {len(text)} characters. Use at least {10 * CONTEXT}.")
    return text


def across_ranks(value: float, device: torch.device) -> list[float]:
    values = [torch.zeros(1, device=device) for _ in range(dist.get_world_size())]
    dist.all_gather(values, torch.tensor([float(value)], device=device))
    return [each.item() for each in values]


def train(engine: zerocore.Engine, batches: RepeatingLoader, steps: int, console: Console) -> None:
    losses, seen, started = [], 0, time.perf_counter()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for step in progress.track(range(1, steps + 1), description="training"):
            for _ in range(engine.gradient_accumulation_steps()):
                tokens = next(batches).to(engine.device)
                loss = next_token_loss(engine, tokens)
                engine.backward(loss)
                engine.step()
                losses.append(loss.detach())
                seen += tokens[:, 1:].numel()
            if step in (1, steps) or step % STEPS_PER_LINE == 0:
                mean = across_ranks(torch.stack(losses).mean().item(), engine.device)
                rate = seen * len(mean) / (time.perf_counter() - started)
                peak = across_ranks(
                    zerocore.get_accelerator().max_memory_allocated(), engine.device
                )
                sizes = ", ".join(f"{size / 2**20:,.0f}" for size in peak)
                console.print(
                    f"step {step:4}/{steps}  loss {sum(mean) / len(mean):.3f}  "
                    f"{rate:7,.0f} tokens/s  memory per rank {sizes} MiB"
                )
                losses, seen, started = [], 0, time.perf_counter()


@torch.no_grad()
def generate(engine: zerocore.Engine, prompt: torch.Tensor, length: int) -> list[int]:
    tokens = prompt.to(engine.device)
    for _ in range(length):
        logits = engine(tokens[None, -CONTEXT:])[0, -1].float()
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.6).softmax(0), 1)])
    return tokens.tolist()


def main() -> None:
    arguments = parse_arguments()
    text = read_text(arguments.data)
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    tokens = torch.tensor([codes[character] for character in text])

    torch.manual_seed(0)
    with zerocore.zero.Init():
        model = GPT(len(alphabet), CONTEXT, width=128, depth=3, heads=4)
    windows = tokens.unfold(0, CONTEXT + 1, 7)
    engine, _, loader, _ = zerocore.initialize(arguments, model, training_data=windows)

    console = Console(quiet=engine.global_rank != 0, highlight=False, soft_wrap=False)
    console.print(
        f"{len(text):,} characters of {arguments.data or 'the Python documentation'}", markup=False
    )
    train(engine, RepeatingLoader(loader), arguments.steps, console)
    sample = "".join(alphabet[code] for code in generate(engine, tokens[:4], 320))
    console.print(Panel(Text(sample), title="sample", width=80))
    engine.destroy()


if __name__ == "__main__":
    main()
