"""ms-swift's recipes, with the DeepSpeed configs that it ships, against the same jobs under DDP."""

import functools
import json
import os

import pytest

from tests.compat import recipes
from tests.compat.environment import FRAMEWORKS
from tests.compat.recipes import assert_same_outcome, phrases

pytestmark = pytest.mark.frameworks

FIRST_PATHS = [FRAMEWORKS / "ms-swift"]

SAMPLING = {"num_generations": 2, "max_completion_length": 4, "reward_funcs": "token_sum"}
RECIPES = {
    "sft": ("sft", {"tuner_type": "full"}),
    "lora": ("sft", {"tuner_type": "lora", "lora_dropout": 0}),
    "dpo": ("rlhf", {"tuner_type": "full", "rlhf_type": "dpo"}),
    "grpo": ("rlhf", {"tuner_type": "full", "rlhf_type": "grpo", **SAMPLING}),
}


@pytest.fixture(scope="module")
def job(framework, tmp_path_factory):
    """`job(recipe, config)` is the subcommand, its flags, and where its last checkpoint will be."""
    inputs = tmp_path_factory.mktemp("inputs")
    framework("common.save_llama", inputs / "model", tied=False)
    with open(inputs / "sft.jsonl", "w") as answers, open(inputs / "rlhf.jsonl", "w") as pairs:
        for prompt, good, bad in zip(phrases(0), phrases(1), phrases(2), strict=True):
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": good}]
            print(json.dumps({"messages": turns}), file=answers)
            print(json.dumps({"messages": turns, "rejected_response": bad}), file=pairs)

    def make(recipe, config, **changes):
        (command, own), output = RECIPES[recipe], tmp_path_factory.mktemp("job")
        settings = {
            **recipes.SETTINGS,
            **own,
            "model": inputs / "model",
            "model_type": "llama",
            "template": "default",
            "torch_dtype": "float32",
            "dataset": inputs / f"{command}.jsonl",
            "check_model": False,  # Which would ask the hub for a newer one.
            "add_version": False,
            "ddp_find_unused_parameters": False,
            "output_dir": output,
            **({"deepspeed": config} if config else {}),
            **changes,
        }
        flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
        return command, flags, output / "checkpoint-3"

    return make


@pytest.fixture(scope="module")
def train(framework, job):
    @functools.cache
    def run(recipe, config, **changes):
        command, flags, output = job(recipe, config, **changes)
        framework("ms_swift.train", command, flags, config and int(config[len("zero")]))
        return output

    return run


@pytest.mark.parametrize("config", ["zero2", "zero3", "zero3_offload"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_same_losses_norms_and_files(train, recipe, config):
    assert_same_outcome(train(recipe, config), train(recipe, None))


@pytest.mark.parametrize("recipe", ["sft", "lora"])
def test_resuming(train, recipe):
    checkpoint = train(recipe, "zero3").with_name("checkpoint-2")
    resumed = train(recipe, "zero3", resume_from_checkpoint=checkpoint)
    assert_same_outcome(resumed, train(recipe, None))


def test_the_command(train, job, tmp_path):
    command, flags, output = job("lora", "zero3")
    path = os.pathsep.join([*map(str, FIRST_PATHS), os.environ["PYTHONPATH"]])
    printed = recipes.launch(
        tmp_path, "swift", command, *flags, NPROC_PER_NODE="2", PYTHONPATH=path
    )
    assert "`import deepspeed` gives zerocore" in printed
    assert_same_outcome(output, train("lora", None))
