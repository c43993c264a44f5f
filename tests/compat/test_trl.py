"""TRL's trainers, unpatched, against the same scripts under DDP."""

import functools

import pytest

from tests.compat.configs import assert_same, each_config

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def models(clients, llama, tmp_path_factory):
    """TRL's fused losses gather the head themselves, unless it is tied and so is there already."""
    untied = tmp_path_factory.mktemp("untied")
    clients("common.save_llama", untied, tied=False)
    return {"tied": llama, "untied": untied}


@pytest.fixture(scope="module")
def under_ddp(clients):
    return functools.cache(lambda script, folder: clients(script, folder, None))


@each_config("stage 2", "stage 3, backend", "stage 3, offload")
@pytest.mark.parametrize(
    ("trainer", "head"), [("sft", "tied"), ("sft", "untied"), ("dpo", "untied"), ("grpo", "tied")]
)
def test_the_same_losses_norms_and_weights(clients, models, under_ddp, trainer, head, config):
    script = f"post_training.{trainer}"
    expected = under_ddp(script, models[head])
    assert min(expected[0]["grad_norm"]) > 0
    assert_same(clients(script, models[head], config), expected)


@each_config("stage 3, backend")
def test_generating_on_an_engine_without_an_optimizer(clients, llama, under_ddp, config):
    script = "post_training.generate_without_an_optimizer"
    for (actual, (on_entry, later)), (expected, _) in zip(
        clients(script, llama, config), under_ddp(script, llama), strict=True
    ):
        assert_same(actual, expected)
        assert on_entry > 0 and later == 0
