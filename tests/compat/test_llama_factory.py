"""LLaMA-Factory's recipes against the same jobs under DDP."""

import functools
from pathlib import Path

import pytest

from tests.compat import recipes
from tests.compat.configs import CONFIGS
from tests.compat.recipes import assert_same_outcome, phrases, write_json

pytestmark = pytest.mark.frameworks

RECIPES = {
    "sft": {"stage": "sft", "finetuning_type": "full", "dataset": "answers"},
    "lora": {"stage": "sft", "finetuning_type": "lora", "dataset": "answers"},
    "reward": {"stage": "rm", "finetuning_type": "full", "dataset": "pairs"},
    "reward, lora": {"stage": "rm", "finetuning_type": "lora", "dataset": "pairs"},
    "dpo": {"stage": "dpo", "finetuning_type": "full", "dataset": "pairs"},
    "dpo, lora": {"stage": "dpo", "finetuning_type": "lora", "dataset": "pairs"},
}


@pytest.fixture(scope="module")
def settings(framework, tmp_path_factory):
    """`settings(recipe, config)` is the content of a job's YAML file, with a new output folder."""
    inputs = tmp_path_factory.mktemp("inputs")
    framework("common.save_llama", inputs / "model", tied=False)
    columns = zip(phrases(0), phrases(1), phrases(2), strict=True)
    write_json(inputs / "rows.json", [dict(zip("abc", row, strict=True)) for row in columns])
    source, prompt = {"file_name": "rows.json"}, {"prompt": "a", "query": None}
    pairs = {"ranking": True, "columns": prompt | {"chosen": "b", "rejected": "c"}}
    answers = {"columns": prompt | {"response": "b"}}
    write_json(inputs / "dataset_info.json", {"answers": source | answers, "pairs": source | pairs})

    def make(recipe, config):
        output = tmp_path_factory.mktemp("job")
        return {
            **recipes.SETTINGS,
            **RECIPES[recipe],
            "model_name_or_path": str(inputs / "model"),
            "dataset_dir": str(inputs),
            "cache_dir": str(inputs / "cache"),
            "template": "empty",
            "do_train": True,
            "use_reentrant_gc": bool(config),  # DDP cannot, with a reward model's unused head.
            "output_dir": str(output / "output"),
            "deepspeed": config and write_json(output / "config.json", CONFIGS[config]),
        }

    return make


@pytest.fixture(scope="module")
def train(framework, settings):
    @functools.cache
    def run(recipe, config, **changes):
        job = settings(recipe, config) | changes
        stage = config and CONFIGS[config]["zero_optimization"]["stage"]
        framework("llama_factory.train", job, stage)
        return Path(job["output_dir"])

    return run


@pytest.mark.parametrize("config", ["stage 2", "stage 3, backend"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_same_losses_norms_and_files(train, recipe, config):
    assert_same_outcome(train(recipe, config), train(recipe, None))


@pytest.mark.parametrize("recipe", ["sft", "lora", "reward"])
def test_resuming(train, recipe):
    checkpoint = str(train(recipe, "stage 3") / "checkpoint-2")
    resumed = train(recipe, "stage 3", resume_from_checkpoint=checkpoint)
    assert_same_outcome(resumed, train(recipe, None))


def test_the_command(train, settings, tmp_path):
    job = settings("lora", "stage 3")
    command = ["llamafactory-cli", "train", write_json(tmp_path / "job.yaml", job)]
    output = recipes.launch(tmp_path, *command, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    assert "`import deepspeed` gives zerocore" in output
    assert_same_outcome(Path(job["output_dir"]), train("lora", None))
