"""The examples, and whole scripts from start to exit."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
GPT = [EXAMPLES / "gpt/train.py", "--deepspeed_config", EXAMPLES / "gpt/config.json"]
LAUNCH = [sys.executable, "-m", "zerocore", "--num_gpus", "2"]
ON_CPU = os.environ | {"ZEROCORE_ACCELERATOR": "cpu"}


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def test_the_demo_learns_under_plain_python(tmp_path):
    (tmp_path / "text.txt").write_text("one rank is enough for this sentence. " * 100)
    result = run([sys.executable, *GPT, "--steps", "25", "--data", tmp_path / "text.txt"])
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.findall(r"loss (\S+) .* tokens/s .* MiB", result.stdout))
    assert last < first / 2 and "is enough" in result.stdout
    assert "stage 3 on 1 x" in result.stderr


def test_sharded_embedding_matches_one_process(ranks):
    def check():
        runpy.run_path(str(EXAMPLES / "sharded_embedding.py"), run_name="__main__")

    ranks(3).run(check)


UNEVEN = """
import sys, torch, zerocore
config = {
    "train_micro_batch_size_per_gpu": 1, "same_host_transport": False,
    "optimizer": {"type": "Adam"},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}
engine, *_ = zerocore.initialize(model=torch.nn.Linear(4, 4), config=config)
for _ in range(1 + engine.global_rank):
    engine.backward(engine(torch.ones(4)).sum())
    print("served", engine.global_rank, engine.global_steps, flush=True)
    engine.step()
"""


def test_a_rank_with_a_batch_more_is_served_and_then_named(tmp_path):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    result = run([*LAUNCH, tmp_path / "uneven.py"], env=ON_CPU)
    assert result.returncode == 1 and "served 1 1" in result.stdout
    assert "rank 0 in exit; rank 1 in step (after backward)" in result.stderr[-1000:]


def test_importing_does_nothing(tmp_path):
    script = (
        "import sys, zerocore; assert 'torch' not in sys.modules\n"
        "[getattr(zerocore, name) for name in zerocore.__all__]\n"
        "import torch; assert not torch.distributed.is_initialized()"
    )
    result = run(
        [sys.executable, "-c", script], env=os.environ | {"ZEROCORE_CACHE_DIR": str(tmp_path)}
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert list(tmp_path.iterdir()) == []
