"""The calls of projects that need GPUs or a cluster, against plain PyTorch."""

import pytest

from tests.compat.configs import assert_same

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("project", "accumulation"), [("chat", 2), ("openrlhf", 1), ("ray_train", 1), ("mm_engine", 1)]
)
def test_the_weights_that_it_ends_with(clients, llama, tmp_path, project, accumulation, stage):
    expected, _ = clients("replays.reference.train", llama, accumulation=accumulation)
    for weights in clients(f"replays.{project}.train", llama, stage, tmp_path):
        assert_same({name: weights[name] for name in expected}, expected)
