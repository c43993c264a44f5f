"""Other models and adapters under Trainer at stage 3, against DDP."""

import pytest

from tests.compat.configs import CONFIGS, assert_same

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(
    ("family", "adapter"),
    [(family, None) for family in ("bert", "mamba", "mixtral", "resnet", "t5", "wav2vec2")]
    + [("llama", adapter) for adapter in ("dora", "adalora", "prompt")],
)
def test_loading_and_training(clients, tmp_path, family, adapter):
    clients("families.save", family, tmp_path)
    expected = clients("families.train", family, tmp_path, None, adapter)
    assert_same(clients("families.train", family, tmp_path, CONFIGS["stage 3"], adapter), expected)
