"""Inputs and outputs of the fine-tuning frameworks that are run by a command."""

import json
import os
import random
import subprocess
import sys

from safetensors.torch import load_file

import zerocore
from tests.compat.configs import assert_same
from tests.compat.environment import CACHES, FRAMEWORKS, OFFLINE
from tests.launcher.running import free_port

ON_CPU = zerocore.get_accelerator().name == "cpu"

#: Trainer's arguments, which both frameworks pass on.
SETTINGS = {
    "use_cpu": ON_CPU,
    "bf16": False,
    "fp16": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,  # Or Adam would turn a rounding error into a full step.
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_steps": 2,
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_num_workers": 0,
}


def phrases(seed, count=32):
    """Phrases of several lengths, in the words of the tiny model's tokenizer."""
    draw = random.Random(seed)
    return [
        " ".join(f"w{draw.randrange(30)}" for _ in range(3 + i % 4)) + " " for i in range(count)
    ]


def write_json(path, content):
    path.write_text(json.dumps(content))
    return str(path)


def outcome(folder):
    """The losses and norms that Trainer has logged in a folder, and the weights saved there."""
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    result = {key: [e[key] for e in history if key in e] for key in ("loss", "grad_norm")}
    assert len(result["loss"]) == SETTINGS["max_steps"] and min(result["grad_norm"]) > 0, result
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return result | {file.name: load_file(file) for file in files}


def assert_same_outcome(folder, expected):
    assert_same(outcome(folder), outcome(expected))


def launch(folder, *command, **variables):
    """Run a command of the frameworks' environment as the docs have it. Returns its output."""
    path = os.pathsep.join([str(FRAMEWORKS / "bin"), os.environ["PATH"]])
    variables |= {"PATH": path, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    result = subprocess.run(
        [sys.executable, "-m", "zerocore", "exec", "--", *map(str, command)],
        env=os.environ | OFFLINE | CACHES | {"OMP_NUM_THREADS": "1"} | variables,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout
