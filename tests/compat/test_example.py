import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.frameworks


def test_the_flan_t5_example_learns_and_saves_a_model_that_loads(clients, tmp_path):
    def run(model, steps):
        flags = f"--train_size 64 --eval_size 4 --learning_rate 0.05 --max_steps {steps}"
        folders = ["--model", tmp_path / model, "--output_dir", tmp_path / f"{model}-tuned"]
        return clients("example.run", [*flags.split(), *folders, "--save_strategy", "no"])[0]

    clients("example.save_model", tmp_path / "t5")
    # The schedule's first update has a rate of 0, so one step only evaluates.
    before, after = run("t5", steps=1), run("t5", steps=8)
    assert after["eval_loss"] < 0.7 * before["eval_loss"]
    saved = load_file(tmp_path / "t5-tuned" / "model.safetensors")
    assert not torch.equal(saved["lm_head.weight"], saved["shared.weight"])
    assert run("t5-tuned", steps=1)["eval_loss"] == after["eval_loss"]
