"""Fine-tunes distilgpt2 on Python's documentation with AdamW and with ZenFlow, and plots both.

python -m benchmarks.zenflow_quality --plot docs/zenflow.svg
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import zerocore

MODEL = "distilbert/distilgpt2"
BASELINE, ZENFLOW = "Synchronous AdamW", "ZenFlow"
HELD_OUT_TOKENS = 1024
EVALUATIONS = 5

Curve = dict[int, float]


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4, help="it falls linearly to zero")
    parser.add_argument("--topk-ratio", type=float, default=0.1)
    parser.add_argument("--update-interval", type=int, default=4)
    parser.add_argument("--plot", help="a file for the picture; needs matplotlib")
    return parser.parse_args(argv)


def sequences(length: int) -> torch.Tensor:
    """The documentation's paragraphs, each once, as shuffled rows of tokens."""
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    encoded = AutoTokenizer.from_pretrained(MODEL)([f"{p}\n" for p in dict.fromkeys(paragraphs)])
    tokens = torch.tensor([token for paragraph in encoded["input_ids"] for token in paragraph])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def fine_tune(name: str, options: argparse.Namespace) -> Iterator[tuple[int, float | None]]:
    """Each step's number, with the held-out loss where it was measured. Step 0 is the start."""
    zero: dict[str, object] = {"stage": 2}
    if name == ZENFLOW:
        zenflow = {"topk_ratio": options.topk_ratio, "update_interval": options.update_interval}
        zero |= {"cpu_offload": True, "zenflow": zenflow | {"overlap_step": True}}
    # Without dropout, so that the optimizer is all that differs.
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    engine, *_ = zerocore.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), options.lr),
        lr_scheduler=lambda each: torch.optim.lr_scheduler.LinearLR(each, 1, 0, options.steps),
        config={"train_batch_size": options.batch, "zero_optimization": zero},
    )
    rows, kept_back = sequences(options.length).to(engine.device), HELD_OUT_TOKENS // options.length
    held_out, batches = rows[:kept_back].chunk(4), rows[kept_back:].split(options.batch)

    def held_out_loss() -> float:
        with torch.no_grad():
            return sum(engine(each, labels=each).loss.item() for each in held_out) / len(held_out)

    yield 0, held_out_loss()
    for step in range(1, options.steps + 1):
        batch = batches[(step - 1) % len(batches)]
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
        if step == options.steps:
            engine.flush()
        is_due = (options.steps - step) % max(1, options.steps // EVALUATIONS) == 0
        yield step, held_out_loss() if is_due else None
    engine.destroy()


def plot(curves: dict[str, Curve], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=name)
    axes.set(xlabel="Step", ylabel="Held-out loss", title="distilgpt2 on Python's documentation")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    options = parse_arguments()
    curves = {
        name: {step: loss for step, loss in fine_tune(name, options) if loss is not None}
        for name in (BASELINE, ZENFLOW)
    }
    for step, expected in curves[BASELINE].items():
        loss = curves[ZENFLOW][step]
        print(f"{step:4}  AdamW {expected:.4f}  ZenFlow {loss:.4f}  {loss / expected - 1:+.2%}")
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
