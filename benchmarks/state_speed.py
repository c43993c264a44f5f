"""Times AdamW's step with 8-bit and bf16 moments, against fp32 ones, bitsandbytes and torchao.

    python -m benchmarks.state_speed [--elements N] [--threads N] [--no-peers]

Contenders take turns, and must move the weights alike. The peers join where they are installed,
on fp32 weights. Unlike kernels.py, this leaves out the norm.
"""

import argparse
import importlib
import importlib.util
import itertools
from collections.abc import Callable

import torch

from benchmarks.kernels import ADAMW, HOST_ELEMENTS, median_milliseconds, positive
from zerocore import get_accelerator
from zerocore.op_builder import ops_for
from zerocore.op_builder.tables import AdamVariant, zero_segment

MASTERS = {
    "fp32 weights": (torch.float32, None),
    "bf16, whole master": (torch.float32, torch.bfloat16),
    "bf16, split master": (torch.int16, torch.bfloat16),
}
MOMENTS = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
PEERS = ("bitsandbytes", "torchao")
Contender = tuple[Callable[[], object], torch.Tensor]  # Its step, and the weights that it moves.


def ours(variant: AdamVariant, grad: torch.Tensor) -> Contender:
    segment = zero_segment(variant, len(grad), grad.device)._replace(grad=grad)
    adam, steps = ops_for(grad.device).adam, itertools.count(1)
    weights = segment.master if segment.weight is None else segment.weight
    return lambda: adam([segment._replace(step=next(steps))], ADAMW, 1.0), weights


def peer(package: str, grad: torch.Tensor) -> Contender:
    weights = torch.zeros_like(grad)
    weights.grad = grad
    optimizer = importlib.import_module(f"{package}.optim").AdamW8bit(
        [weights], ADAMW.lr, (ADAMW.beta1, ADAMW.beta2), ADAMW.eps, ADAMW.weight_decay
    )
    return optimizer.step, weights


def measure(master: str, elements: int, rounds: int, peers: tuple[str, ...] = ()) -> dict:
    """Each contender's median milliseconds."""
    # torchao quantizes only whole blocks.
    grad = torch.randn(-(-elements // 256) * 256, device=get_accelerator().device())
    contenders = {
        name: ours(AdamVariant(grad.dtype, *MASTERS[master], dtype), grad)
        for name, dtype in MOMENTS.items()
    }
    contenders |= {name: peer(name, grad) for name in peers if importlib.util.find_spec(name)}
    steps = {name: step for name, (step, _) in contenders.items()}
    times = median_milliseconds(steps, grad.device, rounds)
    expected = contenders["fp32"][1].float()
    for name, (_, weights) in contenders.items():
        error = (weights - expected).abs().mean() / expected.abs().mean()
        assert error < 0.1, f"{name} is {error:.0%} away from fp32 moments"
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--elements", type=positive, default=HOST_ELEMENTS)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for master in MASTERS:
        peers = PEERS if master == "fp32 weights" and not options.no_peers else ()
        times = measure(master, options.elements, options.rounds, peers)
        for name, milliseconds in times.items():
            print(
                f"{master:20}{name:14}{milliseconds:9.1f} ms {milliseconds / times['fp32']:6.2f}x"
            )


if __name__ == "__main__":
    main()
