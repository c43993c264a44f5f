import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.runs import BF16, Zoo, assert_same, started, train, weights_of
from tests.parity import config_for

GATHER = {"stage3_gather_16bit_weights_on_model_save": True}


@pytest.mark.parametrize(("stage", "same_host"), [(0, True), (2, True), (3, True), (3, False)])
def test_the_file_loads_into_a_plain_model(ranks, tmp_path, stage, same_host):
    def run():
        config = config_for(stage, zero=GATHER, same_host_transport=same_host, **BF16)
        with started(config) as engine:
            train(engine, 2)
            assert engine.save_16bit_model(tmp_path / "new") is True
            state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
            assert (state is None) == (dist.get_rank() > 0)
            return weights_of(engine), state

    weights, trained = ranks(2).run(run)[0]
    saved = torch.load(tmp_path / "new" / "pytorch_model.bin")
    model = Zoo().bfloat16()
    model.load_state_dict(saved)
    assert_same(dict(model.named_parameters()), weights)
    assert saved["head.weight"].data_ptr() == saved["stem.weight"].data_ptr()
    assert list(trained) == [name for name in saved if not name.startswith("blocks.1.")]
