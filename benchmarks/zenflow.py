"""Times ZenFlow against synchronous offload, ours and DeepSpeed's, and counts its transfers.

    python benchmarks/zenflow.py [--tokens N] [--bf16]

One rank trains on one thread, and ZenFlow's worker has a second core. DeepSpeed joins if it is
installed. benchmarks/zenflow_quality.py compares the losses that the two ways of training reach.
"""

import argparse
import importlib
import importlib.metadata
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

import zerocore
from zerocore.accelerator import get_accelerator
from zerocore.zero.host_copies import HostCopies

WINDOW = 4
ZENFLOW = {"topk_ratio": 0.1, "update_interval": WINDOW, "overlap_step": True}
TIMES = ("step", "in step()", "waiting")
SYNCHRONOUS, OVERLAPPED, DEEPSPEED = "synchronous offload", "ZenFlow", "DeepSpeed ZeRO-Offload"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64, help="in a step")
    parser.add_argument("--windows", type=int, default=4, help="how many to time")
    parser.add_argument("--bf16", action="store_true")
    return parser.parse_args(argv)


def build(name: str, options: argparse.Namespace) -> tuple[Any, int]:
    """An engine, and the size of its model in bytes."""
    torch.manual_seed(0)
    shape = {"d_model": options.width, "nhead": 4, "dim_feedforward": 4 * options.width}
    blocks = (nn.TransformerEncoderLayer(**shape, dropout=0.0) for _ in range(options.layers))
    model = nn.Sequential(*blocks)
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    config = {
        "train_batch_size": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "gradient_clipping": 1.0,
        "bf16": {"enabled": options.bf16},
        "zero_optimization": zero | ({"zenflow": ZENFLOW} if name == OVERLAPPED else {}),
    }
    library = zerocore
    if name == DEEPSPEED:
        # One rank, without the shared memory that it would leave behind.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="0")
        library = importlib.import_module("deepspeed")
    engine, *_ = library.initialize(model=model, model_parameters=model.parameters(), config=config)
    return engine, sum(parameter.nbytes for parameter in model.parameters())


@contextmanager
def counted_copies() -> Iterator[Counter[str]]:
    """The bytes that cross between device and host in this block, by direction."""
    copied: Counter[str] = Counter()

    def counting(direction: str) -> Callable[..., Any]:
        copy = getattr(HostCopies, direction)

        def run(copies: HostCopies, target: torch.Tensor, source: torch.Tensor) -> Any:
            copied[direction] += target.nbytes
            return copy(copies, target, source)

        return run

    directions = {direction: counting(direction) for direction in ("to_host", "to_device")}
    with mock.patch.multiple(HostCopies, **directions):
        yield copied


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Means over whole windows, once the selection is past and a result is always pending."""
    engine, model_bytes = build(name, options)
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    inputs, targets = torch.randn(2, options.tokens, options.width, dtype=dtype).to(engine.device)
    seconds: Counter[str] = Counter()

    def timed(key: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = work(*arguments)
            seconds[key] += time.perf_counter() - started
            return result

        return run

    def train(steps: int) -> None:
        for _ in range(steps):
            engine.backward(nn.functional.mse_loss(engine(inputs).float(), targets.float()))
            timed("in step()", engine.step)()
        get_accelerator().synchronize()

    def readings() -> dict[str, float]:
        if name == OVERLAPPED:  # The last step's gradient may not have left yet.
            optimizer.worker.add_up(lambda: None).result()
        moved = copied.total() / model_bytes
        return {**seconds} if name == DEEPSPEED else {**seconds, "transfers": moved}

    optimizer = None if name == DEEPSPEED else engine.train_state.optimizer
    if name == OVERLAPPED:
        optimizer.worker.wait = timed("waiting", optimizer.worker.wait)
    elif name == SYNCHRONOUS:  # It waits for as long as the host's Adam takes, copies aside.
        optimizer._step = timed("waiting", optimizer._step)
    with counted_copies() as copied:
        timed("step", train)(2 * WINDOW)
        before, steps = readings(), options.windows * WINDOW
        timed("step", train)(steps)
        after = readings()
    means = {key: (value - before[key]) / steps for key, value in after.items()}
    engine.destroy()
    return means


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    options = parse_arguments(argv)
    torch.set_num_threads(1)
    names = [SYNCHRONOUS, OVERLAPPED]
    names += [DEEPSPEED] * any(importlib.metadata.distributions(name="deepspeed"))
    results = {name: measure(name, options) for name in names}

    print(f"\n{get_accelerator().device_model()}, {vars(options)}")
    for name, means in results.items():
        times = (f"{key} {1000 * means[key]:.1f} ms" for key in TIMES if key in means)
        print(f"{name:23} {', '.join(times)}")
    ours, plain = results[OVERLAPPED], results[SYNCHRONOUS]
    print(f"Waiting: {ours['waiting'] / plain['waiting']:.1%} of synchronous offload's")
    print(f"Transfers: {ours['transfers']:.3f} models a step, against {plain['transfers']:.3f}")
    for name in results.keys() - {OVERLAPPED}:
        print(f"Speed: {results[name]['step'] / ours['step']:.2f}x that of {name}")
    return results


if __name__ == "__main__":
    main()
