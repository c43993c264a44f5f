"""Times synchronous offload and ZenFlow against their limits, and counts their transfers.

    python -m benchmarks.zenflow [--tokens N] [--accumulate N]

On a GPU the model really trains. Without one this is a simulation: the engine, its threads and the
host's kernels are real, and the device is that of paced_device.py. Its times stand to this
machine's Adam, on one core, as those of a 7B model on one H100 stand to a server's.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

import zerocore
from benchmarks.paced_device import Pace, PacedDevice, paced_device
from zerocore.accelerator import get_accelerator
from zerocore.op_builder import AdamSegment, AdamSettings, ops_for
from zerocore.optim.zenflow.worker import Cores
from zerocore.zero.host_copies import HostCopies, host_copies

SYNCHRONOUS, OVERLAPPED = "synchronous offload", "ZenFlow"
ZENFLOW = {"topk_ratio": 0.1, "update_interval": 4, "overlap_step": True}

# What the simulation assumes, for each second.
FLOPS = 400e12  # 40% of an H100's peak in bf16.
DEVICE_BYTES = 2.5e12
LINK_BYTES = 50e9  # PCIe 5.0 x16.
ADAM_BYTES = 30  # That the host reads and writes for each element.


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=8192, help="in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--host-gb", type=float, default=100, help="the simulated host's GB/s")
    parser.add_argument("--steps", type=int, default=100, help="in a turn, with one selection")
    parser.add_argument("--rounds", type=int, default=3, help="each contender has a turn in each")
    return parser.parse_args(argv)


@contextmanager
def counted_copies() -> Iterator[Counter[str]]:
    """The bytes that cross between device and host in this block, by direction."""
    copied: Counter[str] = Counter()

    def counting(direction: str) -> Callable[..., Any]:
        copy = getattr(HostCopies, direction)

        def run(copies: HostCopies, target: torch.Tensor, *rest: Any, **named: Any) -> Any:
            copied[direction] += target.nbytes
            return copy(copies, target, *rest, **named)

        return run

    directions = {direction: counting(direction) for direction in ("to_host", "to_device")}
    with mock.patch.multiple(HostCopies, **directions):
        yield copied


def seconds_of(work: Callable[[], object]) -> float:
    get_accelerator().synchronize()
    started = time.perf_counter()
    work()
    get_accelerator().synchronize()
    return time.perf_counter() - started


def typical_seconds(work: Callable[[], object]) -> float:
    return statistics.median(seconds_of(work) for _ in range(7))


def adam_seconds(numel: int) -> float:
    """What the host's kernel takes for each element of a bf16 model."""
    master, grad, first, second = (torch.full((numel,), 1e-3) for _ in range(4))
    segment = AdamSegment(master, grad, first, second, master.bfloat16(), step=1)
    settings = AdamSettings(1e-4, 0.9, 0.999, 1e-8, 0.01, decoupled=True)
    return typical_seconds(lambda: ops_for(master.device).adam([segment], settings, 1.0)) / numel


class Workload:
    """A transformer in bf16, and one micro-batch."""

    def __init__(self, options: argparse.Namespace, paced: PacedDevice | None) -> None:
        shape = options.width, 4, 4 * options.width
        blocks = [
            nn.TransformerEncoderLayer(*shape, dropout=0.0, bias=False, dtype=torch.bfloat16)
            for _ in range(options.layers)
        ]
        if paced is not None:
            for block in blocks:
                paced.replace_compute(block)
        device = get_accelerator().device()
        self.model = nn.Sequential(*blocks).to(device)
        self.numel = sum(each.numel() for each in self.model.parameters())
        inputs = torch.randn(1 if paced else options.tokens, options.width)
        self._inputs = inputs.to(device, torch.bfloat16)

    def loss(self, model: nn.Module) -> torch.Tensor:
        return model(self._inputs).float().square().mean()

    def limits(self, accumulate: int, adam: float) -> dict[str, float]:
        """The seconds that a step takes at least, from its parts without an engine."""
        forward = typical_seconds(lambda: self.loss(self.model))
        backward = typical_seconds(
            lambda: torch.autograd.grad(self.loss(self.model), [*self.model.parameters()])
        )
        backward -= forward
        on_host = get_accelerator().empty_host(self.numel, torch.bfloat16, pinned=True)
        on_device = torch.empty_like(on_host, device=get_accelerator().device())
        download = typical_seconds(lambda: host_copies().to_host(on_host, on_device))
        upload = typical_seconds(lambda: host_copies().to_device(on_device, on_host))
        micro_batch = forward + max(backward, download)
        return {
            SYNCHRONOUS: accumulate * micro_batch + max(adam * self.numel, upload),
            OVERLAPPED: accumulate * (forward + backward),
        }


class Contender:
    def __init__(self, name: str, options: argparse.Namespace, workload: Workload) -> None:
        zero: dict[str, Any] = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
        if name == OVERLAPPED:
            zero["zenflow"] = ZENFLOW | {"select_interval": options.steps}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": options.accumulate,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "steps_per_print": 10**9,
            "zero_optimization": zero,
        }
        self.engine, *_ = zerocore.initialize(model=workload.model, config=config)
        self._workload, self._cores = workload, Cores.current()
        self._steps = options.steps if name == OVERLAPPED else -(-options.steps // 10)
        self._train(1)  # So that ZenFlow's turns end with a selection, and leave nothing pending.

    def take_turn(self) -> dict[str, float]:
        """The seconds of a step, and the model sizes that it moves."""
        self._cores.take()
        with counted_copies() as copied:
            seconds = seconds_of(lambda: self._train(self._steps))
        moved = copied.total() / (2 * self._workload.numel)
        return {"step": seconds / self._steps, "transfers": moved / self._steps}

    def _train(self, steps: int) -> None:
        for _ in range(steps * self.engine.gradient_accumulation_steps()):
            self.engine.backward(self._workload.loss(self.engine))
            self.engine.step()
        if worker := getattr(self.engine.train_state.optimizer, "worker", None):
            worker.wait([worker.update(lambda: None)])


def measure(options: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    """Each contender's turns, with its limit."""
    with ExitStack() as stack:
        stack.callback(Cores.current().take)
        is_simulated, paced = get_accelerator().name == "cpu", None
        torch.set_num_threads(1 if is_simulated else get_accelerator().usable_cores())
        adam = adam_seconds(min(2**25, 12 * options.layers * options.width**2))
        if is_simulated:
            slower = adam / (ADAM_BYTES / (options.host_gb * 1e9))
            real = 2 * options.tokens / FLOPS, 1 / LINK_BYTES, 1 / DEVICE_BYTES
            paced = stack.enter_context(paced_device(Pace(*(slower * each for each in real))))
        limits, contenders = Workload(options, paced).limits(options.accumulate, adam), {}
        for name in (SYNCHRONOUS, OVERLAPPED):
            contenders[name] = Contender(name, options, Workload(options, paced))
            stack.callback(contenders[name].engine.destroy)
        turns: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
        for _ in range(options.rounds):
            for name, contender in contenders.items():
                turns[name].append(contender.take_turn() | {"limit": limits[name]})
    return turns


def medians(turns: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    options, accelerator = parse_arguments(argv), get_accelerator()
    turns = measure(options)
    results = {name: medians(own) for name, own in turns.items()}
    kind = "A simulated device beside " * (accelerator.name == "cpu")
    print(f"\n{kind}{accelerator.device_model()}, {vars(options)}")
    for name, own in results.items():
        ratios = ", ".join(f"{turn['step'] / turn['limit']:.2f}" for turn in turns[name])
        print(
            f"{name:20} {1000 * own['step']:.1f} ms a step, {own['step'] / own['limit']:.2f}x its "
            f"limit ({ratios}), {own['transfers']:.3f} model sizes moved"
        )
    speed_up = results[SYNCHRONOUS]["step"] / results[OVERLAPPED]["step"]
    print(f"ZenFlow has {speed_up:.2f}x the step rate of synchronous offload")
    return results


if __name__ == "__main__":
    main()
