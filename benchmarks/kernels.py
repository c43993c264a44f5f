"""Times the optimizer step's kernels against torch's and DeepSpeed's, on the same work.

    python benchmarks/kernels.py [--small] [--split] [--json FILE]

A step is the gradient norm, clipping, AdamW and the bf16 copy of the weights. Contenders take
turns, so that noise hits all alike, and must reach the same weights. DeepSpeed joins on the host
if it is installed. Where there is a GPU, it is measured first.
"""

import argparse
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from zerocore.accelerator import get_accelerator, host
from zerocore.op_builder import AdamSegment, AdamSettings, FusedAdamBuilder, SplitMaster, ops_for

HOST = torch.device("cpu")
HOST_ELEMENTS, GPU_ELEMENTS, SMALL_ELEMENTS = 50_000_000, 250_000_000, 500_000
MAX_NORM = 1.0
ADAMW = AdamSettings(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01, decoupled=True)


class Contender:
    """Its own fp32 weights, their gradients and their bf16 copies, the same for everyone."""

    def __init__(self, device: torch.device, elements: int, tensors: int) -> None:
        generator = torch.Generator(device).manual_seed(0)
        masters, grads = (
            torch.rand(elements, generator=generator, device=device) for _ in range(2)
        )
        # Away from zero, where rounding in the clip factor would show through Adam's epsilon.
        self.grads = grads.add_(1).tensor_split(tensors)
        self.masters = masters.tensor_split(tensors)
        self.weights = masters.bfloat16().tensor_split(tensors)

    def step(self) -> None:
        raise NotImplementedError


class Zerocore(Contender):
    def __init__(self, device: torch.device, elements: int, tensors: int) -> None:
        super().__init__(device, elements, tensors)
        self.ops = ops_for(device)
        moments = (torch.zeros(elements, device=device).tensor_split(tensors) for _ in range(2))
        self.state = list(zip(self.masters, self.grads, *moments, self.weights, strict=True))
        self.steps = 0

    def step(self) -> None:
        self.steps += 1
        norm = self.ops.sum_squares(self.grads).item() ** 0.5
        self.ops.adam(self.segments(), ADAMW, min(1.0, MAX_NORM / (norm + 1e-6)))

    def segments(self) -> list[AdamSegment]:
        return [AdamSegment(*tensors, self.steps) for tensors in self.state]


class Split(Zerocore):
    """zerocore with the split master of stage 3."""

    def __init__(self, device: torch.device, elements: int, tensors: int) -> None:
        super().__init__(device, elements, tensors)
        self.splits = [
            SplitMaster(weight, weight.short(), weight[::8].byte()) for weight in self.weights
        ]
        for split, master in zip(self.splits, self.masters, strict=True):
            split.write(master)

    def segments(self) -> list[AdamSegment]:
        return [
            AdamSegment(split.remainder, *tensors[1:], self.steps, split.ties)
            for split, tensors in zip(self.splits, self.state, strict=True)
        ]


class Torch(Contender):
    def __init__(self, device: torch.device, elements: int, tensors: int) -> None:
        super().__init__(device, elements, tensors)
        for master, grad in zip(self.masters, self.grads, strict=True):
            master.grad = grad
        betas = (ADAMW.beta1, ADAMW.beta2)
        self.optimizer = self.make_optimizer(
            lr=ADAMW.lr, betas=betas, eps=ADAMW.eps, weight_decay=ADAMW.weight_decay
        )

    def make_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.masters, fused=True, **options)

    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.masters, MAX_NORM, foreach=True)
        self.optimizer.step()
        torch._foreach_copy_(self.weights, self.masters)


class DeepSpeed(Torch):
    def make_optimizer(self, **options: Any) -> torch.optim.Optimizer:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        return DeepSpeedCPUAdam(self.masters, adamw_mode=True, **options)


def median_milliseconds(
    work: dict[str, Callable[[], Any]], device: torch.device, rounds: int
) -> dict[str, float]:
    calls = 1 if device == HOST else 10  # Queued back to back, so that launches overlap the work.
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + rounds):
        for name, function in work.items():
            get_accelerator().synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            get_accelerator().synchronize()
            times[name].append(1000 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def measure(
    device: torch.device, elements: int, tensors: int, rounds: int, split: bool = False
) -> dict[str, Any]:
    peers = [Torch, Split] if split else [Torch]
    if device == HOST and any(importlib.metadata.distributions(name="deepspeed")):
        peers.append(DeepSpeed)
    ours = Zerocore(device, elements, tensors)
    others = {peer.__name__: peer(device, elements, tensors) for peer in peers}
    source, copy = (torch.ones(elements, device=device) for _ in range(2))

    work: dict[str, Callable[[], Any]] = {
        "zerocore": ours.step,
        **{name: other.step for name, other in others.items()},
        "norm": lambda: ours.ops.sum_squares(ours.grads),
        "copy": lambda: copy.copy_(source),
    }
    times = median_milliseconds(work, device, rounds)
    if split:
        others["Split"].masters = [each.join() for each in others["Split"].splits]
    for other in others.values():
        # A twentieth of one step: the peers' fp32 norm is not exact.
        torch.testing.assert_close(other.masters, ours.masters, rtol=0, atol=ADAMW.lr / 20)
        torch.testing.assert_close(other.weights, ours.weights, rtol=2**-7, atol=ADAMW.lr / 20)

    megabytes = source.nbytes / 1e6
    return {
        "device": host.processor_model() if device == HOST else get_accelerator().device_model(),
        "threads": torch.get_num_threads() if device == HOST else None,
        "implementation": FusedAdamBuilder(device).choose().implementation,
        "elements": elements,
        "step_ms": {name: times[name] for name in ("zerocore", *others)},
        "speed_up": {name: times[name] / times["zerocore"] for name in others},
        "norm_gb_per_s": megabytes / times["norm"],
        "copy_gb_per_s": 2 * megabytes / times["copy"],  # Read and written.
    }


def show(result: dict[str, Any]) -> None:
    table = Table("", "measured", "zerocore's ratio")
    for name, milliseconds in result["step_ms"].items():
        ratio = result["speed_up"].get(name)
        table.add_row(f"{name} step", f"{milliseconds:.2f} ms", ratio and f"{ratio:.2f}x")
    share = result["norm_gb_per_s"] / result["copy_gb_per_s"]
    table.add_row("zerocore norm", f"{result['norm_gb_per_s']:.1f} GB/s")
    table.add_row("Torch copy", f"{result['copy_gb_per_s']:.1f} GB/s", f"{share:.2f}x")
    threads = f", {result['threads']} thread(s)" if result["threads"] else ""
    print(
        f"{result['device']}{threads}, {result['elements']:,} elements, {result['implementation']}"
    )
    Console().print(table)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--elements", type=positive, help="default: 50M on the host, 250M on a GPU")
    size.add_argument(
        "--small",
        dest="elements",
        action="store_const",
        const=SMALL_ELEMENTS,
        help="a rehearsal, too small for the targets to mean anything",
    )
    parser.add_argument("--split", action="store_true", help="also time a split master")
    parser.add_argument("--tensors", type=positive, default=1, help="to cut the elements into")
    parser.add_argument("--threads", type=positive, nargs="+", help="default: 1, 2, 4, ... cores")
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()

    cores = get_accelerator().usable_cores()
    thread_counts = options.threads or sorted({cores, *(2**n for n in range(cores.bit_length()))})
    runs = [(HOST, HOST_ELEMENTS, threads) for threads in thread_counts]
    if (device := get_accelerator().device()) != HOST:
        runs.insert(0, (device, GPU_ELEMENTS, 1))

    results = []
    for device, elements, threads in runs:
        torch.set_num_threads(threads)
        elements = options.elements or elements
        results.append(measure(device, elements, options.tensors, options.rounds, options.split))
        show(results[-1])
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
