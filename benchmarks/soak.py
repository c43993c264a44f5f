"""Kills a job at random moments while it saves in the background, and checks how it ends.

    python benchmarks/soak.py [--kills 20] [--ranks 2] [--stage 3] [--seed 0] [--folder DIR]

The launcher restarts the job after each SIGKILL. It must end with the weights of a run that was
never broken, bit for bit, and leave no process behind, and no file but its checkpoints. Three kills
in four come while it trains, and the others at any moment of its start.
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

import psutil
import torch
from torch import nn

import zerocore
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint
from zerocore.checkpoint.under_way import saves_of

WIDTH, LAYERS, SAMPLES = 256, 4, 200
STEPS_PER_KILL, SAVE_INTERVAL, KEPT = 12, 2, 2
MARK = "ZEROCORE_SOAK"  # In the environment of every process of a job.
PATIENCE_SECONDS = 600


def train(stage: int, steps: int) -> None:
    """One rank of the job. Dropout, the schedule and the loader all have state to resume."""
    zerocore.init_distributed()
    torch.manual_seed(0)
    layers = [(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(LAYERS)]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": steps}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    model = nn.Sequential(*(nn.Sequential(*layer) for layer in layers))
    engine, _, loader, _ = zerocore.initialize(
        model=model, config=config, training_data=torch.randn(SAMPLES, WIDTH)
    )
    assert loader is not None
    engine.load_checkpoint("checkpoints")
    while engine.global_steps < steps:
        for batch in loader:
            batch = batch.to(engine.device)
            engine.backward((engine(batch) - batch).square().mean())
            engine.step()
            if engine.was_step_applied() and engine.global_steps % SAVE_INTERVAL == 0:
                engine.save_checkpoint("checkpoints", async_save=True, keep_last=KEPT)
            if engine.was_step_applied() and engine.global_rank == 0:
                print("step", flush=True)
            if engine.global_steps == steps:
                break
    engine.destroy()


class Job:
    """The launcher, in a folder of its own that is also its place for temporary files."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        folder.mkdir()
        command = [sys.executable, "-m", "zerocore", "--no_local_rank"]
        command += ["--num_gpus", str(options.ranks), "--max_restarts", str(options.kills)]
        command += [str(Path(__file__).absolute()), "--as_rank", *sys.argv[1:]]
        environment = os.environ | {MARK: str(folder), "TMPDIR": str(folder)}
        with self.log.open("w") as log:
            self.launcher = psutil.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log
            )

    def steps_taken(self) -> int:
        """In all attempts together."""
        return self.log.read_text(errors="replace").count("step\n")

    def ranks(self, attempt: int) -> list[psutil.Process]:
        wanted = {MARK: str(self.folder), "TORCHELASTIC_RESTART_COUNT": str(attempt)}
        supervisors = self.launcher.children()
        return having([rank for each in supervisors for rank in each.children()], wanted)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                self.fail("The job ended early, or hangs.")
            time.sleep(0.005)

    def finish(self) -> dict[str, torch.Tensor]:
        """The final weights."""
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            if self.launcher.wait(PATIENCE_SECONDS) == 0:
                return get_fp32_state_dict_from_zero_checkpoint(self.folder / "checkpoints")
        return self.fail("The job failed, or hangs.")

    def files(self) -> list[str]:
        """All that is in its folder. The names of a tag's data differ from run to run."""
        paths = (path.relative_to(self.folder).parts for path in self.folder.rglob("*"))
        return sorted("/".join(re.sub("^generation-.*", "*", p) for p in path) for path in paths)

    def fail(self, reason: str) -> NoReturn:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.launcher.kill()
        sys.exit(f"{self.log.read_text(errors='replace')[-4000:]}\n{reason}")


def having(processes: Iterable[psutil.Process], variables: dict[str, str]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.environ().items() >= variables.items():
                found.append(process)
    return found


def kill_once(
    job: Job, attempt: int, ranks: int, chance: random.Random, start: float, step: float
) -> str:
    """Kill a rank of this attempt, and say when. `start` and `step` are typical seconds."""
    job.wait_until(lambda: len(job.ranks(attempt)) == ranks)
    victim, before = chance.choice(job.ranks(attempt)), job.steps_taken()
    if chance.random() < 0.75:
        wanted = before + chance.randint(1, STEPS_PER_KILL // 2)
        job.wait_until(lambda: job.steps_taken() >= wanted)
        time.sleep(chance.uniform(0, SAVE_INTERVAL * step))
    else:
        deadline = time.monotonic() + chance.uniform(0, start)
        job.wait_until(lambda: time.monotonic() > deadline or job.steps_taken() > before)
    moment = "training" if job.steps_taken() > before else "starting"
    moment = "saving" if saves_of(victim.pid) else moment
    victim.kill()
    return moment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"kills": 20, "ranks": 2, "stage": 3, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", help="where to save (default: the temporary folder)")
    parser.add_argument("--as_rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    steps = STEPS_PER_KILL * (options.kills + 1)
    if options.as_rank:
        return train(options.stage, steps)

    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        began, unbroken = time.monotonic(), Job(Path(scratch, "unbroken").absolute(), options)
        unbroken.wait_until(lambda: unbroken.steps_taken() > 0)
        start = time.monotonic() - began
        unbroken.wait_until(lambda: unbroken.steps_taken() == steps)
        step, expected = (time.monotonic() - began - start) / steps, unbroken.finish()

        job, chance = Job(Path(scratch, "killed").absolute(), options), random.Random(options.seed)
        moments = Counter(
            kill_once(job, attempt, options.ranks, chance, start, step)
            for attempt in range(options.kills)
        )
        weights = job.finish()
        faults = {
            "weights that differ": [k for k, v in expected.items() if not weights[k].equal(v)],
            "processes left": having(psutil.process_iter(), {MARK: str(job.folder)}),
            "files left": list((Counter(job.files()) - Counter(unbroken.files())).elements()),
        }
        print(f"{options.kills} kills:", ", ".join(f"{n} while {m}" for m, n in moments.items()))
        print(f"{steps} steps, and {job.steps_taken() - steps} taken again")
        for name, found in faults.items():
            print(f"{name}: {found or 'none'}")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
