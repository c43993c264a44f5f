"""The optimizers that fine-tuners use, from their own packages."""

import pkgutil

import pytest
import torch

from tests.checkpoint import runs
from tests.compat.configs import CONFIGS, assert_same

pytestmark = pytest.mark.frameworks

# A gradient that differs from DDP's in its last bit may round to another 8-bit code.
SAME_SUMS = {"gradient_accumulation_steps": 1, "max_grad_norm": 1e9}


@pytest.fixture(scope="module")
def wide_llama(clients, tmp_path_factory):
    """Its matrices are large enough for 8-bit state, and for 4-bit weights."""
    folder = tmp_path_factory.mktemp("wide_llama")
    clients("common.save_llama", folder, hidden_size=64, layers=1)
    return folder


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("bitsandbytes", 2),
        ("torchao", 3),
        ("transformers' Adafactor", 3),
        ("torch's Adafactor", 1),
        ("torch's Muon", 2),
        ("Lamb", 3),
        ("schedulefree", 3),
        ("Prodigy", 2),
    ],
)
def test_pytorchs_bits_through_a_save_and_on_fewer_ranks(clients, ranks, tmp_path, name, stage):
    def resume_alone():
        return pkgutil.resolve_name("tests.compat.clients.optimizers.resume_alone")(name, tmp_path)

    expected, _ = clients("optimizers.train_and_resume", name, stage, tmp_path)
    runs.assert_same(ranks(1).run(resume_alone)[0], expected)


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("stage 2", {"optim": "adamw_bnb_8bit"} | SAME_SUMS),
        ("stage 3, backend", {"optim": "adamw_torch_8bit"} | SAME_SUMS),
        ("stage 3", {"optim": "adafactor"}),
        ("stage 3", {"optim": "schedule_free_adamw", "eval_strategy": "steps", "eval_steps": 2}),
        ("stage 3", {"optim": "paged_adamw_8bit", "lora": True, "four_bits": True}),
    ],
    ids=["bitsandbytes", "torchao", "Adafactor", "schedule-free", "QLoRA"],
)
def test_trainers_optim(clients, wide_llama, tmp_path, stage, changes):
    def train(config, **more):
        results = clients("optimizers.train_eagerly", wide_llama, config, **changes, **more)
        for weights in (each["weights"] for each in results):  # Packed bytes may read as NaN.
            weights.update(
                {k: w.view(torch.int32) for k, w in weights.items() if "base_layer" in k}
            )
        return results

    saving = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 2}
    unbroken = train(CONFIGS[stage], **saving)
    assert_same(unbroken, train(None))
    resumed = train(CONFIGS[stage], resume=str(tmp_path / "checkpoint-2"), **saving)
    runs.assert_same(resumed[0]["weights"], unbroken[0]["weights"])
