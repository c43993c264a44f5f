"""Trainer and accelerate with `sp_backend="deepspeed"` and `autotp_size`, unedited."""

import pytest
import torch

from tests.compat.configs import auto_config

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(("stage", "gas"), [(1, 2), (3, 1)])
@pytest.mark.parametrize(("sequence", "tensor"), [(2, 1), (1, 2)])
def test_trainer_trains_saves_and_resumes(clients, llama, tmp_path, stage, gas, sequence, tensor):
    config = auto_config(stage) | {"tensor_parallel": {"autotp_size": tensor}}
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    expected = clients("parallel.plain_loop", llama, gas, by_tokens=sequence == 1)[0]
    eval_loss = expected.pop("eval_loss")
    for resume in (None, str(tmp_path / "checkpoint-3")):
        actual = clients("parallel.train", llama, config, tmp_path, sequence, resume, gas)[0]
        actual["weights"].pop("lm_head.weight", None)  # It is tied.
        # Trainer weighs the two batches by their tokens where a rank has both.
        assert actual.pop("eval_loss") == pytest.approx(eval_loss, rel=0.05)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)


def test_an_accelerate_loop(clients, llama):
    expected = clients("parallel.plain_loop", llama)[0]["weights"]
    actual = clients("parallel.accelerate_loop", llama, auto_config(2))[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)
