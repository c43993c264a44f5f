"""Time zerocore beside FSDP2 on CPU ranks that are joined by a slow link.

    python benchmarks/links/run.py thin      # 2 ranks, 25 MB/s each way
    python benchmarks/links/run.py distant   # 4 ranks, 5 ms each way, a bucket for each block

Each rank is in a network namespace. PYTHONPATH may point at another checkout of zerocore.
"""

import argparse
import dataclasses
import multiprocessing
import os
import statistics
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "training"))
# torch's store warns of each address that has no name.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import trainers
from contenders import fsdp2
from namespaces import Network, NoNamespacesError
from turns import Build, Ranks, Sample
from workload import Workload

import zerocore

COMPUTING = "computing alone"
_FIRST_PORT = 29500


@dataclasses.dataclass(frozen=True)
class Case:
    workload: Workload  # Its `steps` are the timed ones of a turn.
    megabytes: float = 0  # A second, each way.
    milliseconds: float = 0  # Each way.
    bucket_per_block: bool = False
    turns: int = 2


CASES = {
    "thin": Case(Workload(width=256, tokens=1024, ranks=2, warm_up=4, steps=1), megabytes=25),
    "distant": Case(
        Workload(width=64, depth=32, vocabulary=256, ranks=4, warm_up=4, steps=2),
        milliseconds=5,
        bucket_per_block=True,
    ),
}


def contenders(case: Case, stages: list[int]) -> dict[str, Build]:
    found: dict[str, Build] = {COMPUTING: trainers.computing_alone} if case.megabytes else {}
    for stage in stages:
        ours = partial(trainers.ours, stage=stage, bucket_per_block=case.bucket_per_block)
        found |= {f"zerocore {stage}": ours, f"FSDP2 {stage}": partial(fsdp2, reshard=stage == 3)}
    return found


def measure(case: Case, builds: dict[str, Build]) -> tuple[dict[str, list[Sample]], float]:
    """Each contender's timed steps, and the loss before any update."""
    workload = case.workload
    with ExitStack() as stack:
        network = stack.enter_context(closing(Network(workload.ranks, case.milliseconds > 0)))
        jobs = {
            name: stack.enter_context(closing(Ranks(build, workload, network.hosts, port)))
            for port, (name, build) in enumerate(builds.items(), _FIRST_PORT)
        }
        # The link is still fast, which keeps the warm-up short.
        first_losses = [job.train(workload.warm_up)[0].loss for job in jobs.values()]
        if case.megabytes:
            network.pace(case.megabytes * 1e6)
        if case.milliseconds:
            network.delay(case.milliseconds / 1e3)
        samples: dict[str, list[Sample]] = {name: [] for name in jobs}
        for _ in range(case.turns):
            for name, job in jobs.items():
                # A turn's first step is not timed: the pause has hidden the transfers that the
                # step before it left running, and the last contender's may still be.
                samples[name] += job.train(1 + workload.steps)[1:]
        return samples, first_losses[0]


def report(case: Case, stages: list[int], samples: dict[str, list[Sample]]) -> None:
    seconds = {name: statistics.median(s.seconds for s in steps) for name, steps in samples.items()}
    print("| Contender | Step, s | Range, s | Sent by a rank, MB | Loss |\n|---|---|---|---|---|")
    for name, steps in samples.items():
        times, sent = [s.seconds for s in steps], statistics.mean(s.sent for s in steps)
        print(
            f"| {name} | {seconds[name]:.3f} | {min(times):.3f} to {max(times):.3f} "
            f"| {sent / 1e6:.1f} | {steps[-1].loss:.5f} |"
        )
    print()
    ranks = case.workload.ranks
    for stage in stages:
        ours = seconds[f"zerocore {stage}"]
        print(
            f"Stage {stage}: FSDP2's step takes {seconds[f'FSDP2 {stage}'] / ours:.2f}x zerocore's."
        )
        if case.megabytes:
            # The gradients cross once. The weights cross once at stage 2, and twice at stage 3.
            passes = {2: 2, 3: 3}[stage]
            megabytes = passes * 4 * case.workload.parameters() * (ranks - 1) / ranks / 1e6
            sending = megabytes / case.megabytes
            limit = max(sending, seconds[COMPUTING])
            print(
                f"  The limit is {limit:.3f} s: computing alone takes {seconds[COMPUTING]:.3f} s, "
                f"and {megabytes:.1f} MB at the link's rate {sending:.3f} s. "
                f"zerocore takes {ours / limit:.2f}x the limit."
            )


def check_losses(samples: dict[str, list[Sample]], first_loss: float) -> None:
    losses = {name: steps[-1].loss for name, steps in samples.items() if name != COMPUTING}
    lowest, highest = min(losses.values()), max(losses.values())
    if not all(loss - lowest < (first_loss - highest) / 100 for loss in losses.values()):
        raise SystemExit(
            f"The contenders did not train alike, so their times do not compare: from "
            f"{first_loss:.5f} they reached {losses}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("link", choices=CASES)
    parser.add_argument("--stages", type=int, nargs="+", choices=(2, 3), default=[2, 3])
    parser.add_argument("--turns", type=int, help="of each contender")
    parser.add_argument("--steps", type=int, help="timed in each turn")
    sizes = ("width", "depth", "vocabulary", "context", "tokens", "ranks")
    for name in sizes:
        parser.add_argument(f"--{name}", type=int)
    options = parser.parse_args()
    case = CASES[options.link]
    given = {name: value for name in (*sizes, "steps") if (value := getattr(options, name))}
    workload = dataclasses.replace(case.workload, **given)
    case = dataclasses.replace(case, workload=workload, turns=options.turns or case.turns)

    link = f"{case.megabytes:g} MB/s" if case.megabytes else f"{case.milliseconds:g} ms"
    print(
        f"{workload.ranks} ranks, {link} each way; {workload.depth} blocks of width "
        f"{workload.width}, {workload.tokens} tokens, fp32; {case.turns} turns of {workload.steps} "
        f"timed step(s); zerocore from {Path(zerocore.__file__).parent}\n",
        flush=True,
    )
    try:
        samples, first_loss = measure(case, contenders(case, options.stages))
    except NoNamespacesError as error:
        raise SystemExit(str(error)) from None
    report(case, options.stages, samples)
    check_losses(samples, first_loss)


if __name__ == "__main__":
    # Imported once for all ranks. Any optimizer would import the first.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    main()
