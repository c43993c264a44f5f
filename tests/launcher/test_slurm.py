"""What the launcher asks of SLURM, as an `srun` that only records its call sees it."""

import os
from pathlib import Path

import pytest

from tests.launcher.forked import run_forked
from zerocore.cli.main import main

PER_TASK = "SLURM_JOB_ID=1 SLURM_GPUS_PER_TASK=1 SLURM_CPUS_PER_TASK=4 SLURM_TASKS_PER_NODE=4(x2)"
UNEVEN = f"{PER_TASK} SLURM_TASKS_PER_NODE=4,3"


def launch(flags):
    return main(["--launcher", "slurm", "--hostfile", "hosts", *flags, "train.py"])


@pytest.mark.parametrize(
    ("environment", "flags", "expected"),
    [
        (PER_TASK, [], ["--gpus-per-node=4"]),
        (PER_TASK, ["--include", "a:1,2"], ["--gpus-per-node=3"]),
        (UNEVEN, ["--exclude", "b:3"], ["--gpus=7"]),
        (PER_TASK, ["--launcher_args=--gres=gpu:2"], ["--gres=gpu:2"]),
        ("SLURM_JOB_ID=1 SLURM_TRES_PER_TASK=cpu=4,gres/gpu=1", [], ["--gpus-per-node=4"]),
        ("SLURM_JOB_ID=1 SLURM_TRES_PER_TASK=cpu=4 SRUN_CPUS_PER_TASK=4", [], []),
    ],
)
def test_a_nodes_task_gets_the_resources_of_all_its_ranks(workspace, environment, flags, expected):
    Path("hosts").write_text("a slots=4\nb slots=4")
    Path("srun").write_text(
        '#!/bin/sh\necho "$@" > arguments; env | grep -E "^S(LURM|RUN)_" > shares\n'
    )
    Path("srun").chmod(0o755)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]
    os.environ.update(assignment.split("=", 1) for assignment in environment.split())
    os.environ["PATH"] = f"{workspace}{os.pathsep}{os.environ['PATH']}"
    run_forked((None, launch, flags))

    arguments = Path("arguments").read_text().split()
    assert [word for word in arguments if word.startswith("--g")] == expected
    assert "_PER_TASK=" not in Path("shares").read_text()
