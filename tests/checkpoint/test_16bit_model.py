"""Whole weights from a running engine."""

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.runs import BF16, Zoo, assert_same, started, train, weights_of
from tests.parity import config_for
from tests.ranks import logged
from zerocore.errors import UsageError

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


def test_stage_3_without_the_gather_setting_says_so(ranks, tmp_path):
    def run():
        with started(config_for(3)) as engine, logged() as messages:
            assert engine.save_16bit_model(tmp_path) is False
        return messages

    assert "stage3_gather_16bit_weights_on_model_save" in ranks(2).run(run)[0][0]
    assert not list(tmp_path.iterdir())


def test_empty_placeholders_cannot_be_saved_by_mistake(ranks, tmp_path):
    def run():
        with started(config_for(3)) as engine:
            block, path = engine.module.blocks[0], tmp_path / str(dist.get_rank())
            for empty in (block, dict(block.named_parameters()), block.up.weight.data.cpu()):
                with pytest.raises(UsageError, match="is sharded across ranks"):
                    torch.save(empty, path)

    ranks(2).run(run)
