"""sentence-transformers' trainer against the same script under DDP."""

import functools

import pytest

from tests.compat.configs import CONFIGS, assert_same

pytestmark = pytest.mark.frameworks

LOSS = "MultipleNegativesRankingLoss"


@pytest.fixture(scope="module")
def train(framework, tmp_path_factory):
    """The script's result, what the model that it saved makes of some text, and its folder."""
    model = tmp_path_factory.mktemp("model")
    framework("common.save_llama", model)

    @functools.cache
    def run(config, loss, resume=None):
        output = tmp_path_factory.mktemp("job")
        result = framework("sentences.train", model, CONFIGS.get(config), output, loss, resume)
        return [result, framework("sentences.encode", output / "model")], output

    return run


@pytest.mark.parametrize("config", ["stage 2", "stage 3, backend"])
@pytest.mark.parametrize("loss", [LOSS, f"Cached{LOSS}"])
def test_the_same_losses_weights_and_saved_model(train, config, loss):
    assert_same(train(config, loss)[0], train(None, loss)[0])


def test_resuming(train):
    expected, output = train("stage 3", LOSS)
    assert_same(train("stage 3", LOSS, str(output / "checkpoint-2"))[0], expected)
