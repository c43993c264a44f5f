"""accelerate's own loop, unpatched, against the same loop under DDP."""

import pytest

from tests.compat.configs import assert_same, each_config

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def under_ddp(clients, llama):
    return clients("loop.train", llama, None)


@each_config("stage 1", "stage 2, offload", "stage 3", "stage 3, backend")
def test_a_loop_trains_saves_and_resumes(clients, llama, under_ddp, tmp_path, config):
    results = clients("loop.train", llama, config, save_to=tmp_path)
    resumed = clients("loop.train", llama, config, resume=tmp_path)
    for result, again, expected in zip(results, resumed, under_ddp, strict=True):
        assert_same([result["losses"], result["norms"]], [expected["losses"], expected["norms"]])
        assert again["losses"] == result["losses"][5:]
    assert_same(results[0]["state"], under_ddp[0]["state"])
    assert_same(resumed[0]["state"], under_ddp[0]["state"])
