"""A model or an optimizer that has changed since `initialize` saves and resumes."""

import pytest
import torch
from torch import nn

from tests.checkpoint.runs import assert_same, state_of
from tests.engine.changes import (
    BF16,
    ZENFLOW,
    add_block,
    add_group,
    partly_frozen,
    swap_blocks,
    toggle_adapter,
    unfreeze,
    without_stem,
)
from tests.parity import (
    OFFLOADS,
    Net,
    adamw,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seed,
    seeded,
    train_engine,
)
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (2, {}), (3, {}), OFFLOADS[3], (3, ZENFLOW)])
def test_the_next_checkpoint_resumes(ranks, stage, zero, tmp_path):
    def change(engine):
        seed(1)
        add_block(engine.module, engine.optimizer)
        engine.module.blocks[1].bfloat16()
        toggle_adapter(engine.module, engine.optimizer)
        engine.module.blocks[-1].up.adapter.bfloat16()

    def check():
        config = config_for(stage, 1, zero, **BF16)
        with engine_for(seeded(partly_frozen), config, adamw) as engine:
            train_engine(engine, plain_loss, 1)
            change(engine)
            unfreeze(engine.module, engine.optimizer)
            train_engine(engine, plain_loss, 2, first_step=1)
            engine.save_checkpoint(tmp_path)
            expected = train_engine(engine, plain_loss, 3, first_step=3), state_of(engine)

        # The resumed script comes to its unfreezing only after the load.
        with engine_for(seeded(partly_frozen), config, adamw) as engine:
            change(engine)
            engine.load_checkpoint(tmp_path)
            unfreeze(engine.module, engine.optimizer)
            actual = train_engine(engine, plain_loss, 3, first_step=3), state_of(engine)
        assert_same(actual, expected)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [1, 3])
def test_parameters_that_have_moved_are_saved_under_their_new_names(ranks, stage, tmp_path):
    def move(model):
        swap_blocks(model, None)
        model.blocks.insert(1, nn.Identity())
        return model

    def check():
        config = config_for(stage, zero={"stage3_gather_16bit_weights_on_model_save": True})
        with engine_for(seeded(Net), config) as engine:
            move(engine.module)
            engine.save_16bit_model(tmp_path)
            engine.save_checkpoint(tmp_path)

    ranks(2).run(check)
    expected = move(seeded(Net)).state_dict()
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), expected)
    assert_same(dict(get_fp32_state_dict_from_zero_checkpoint(tmp_path)), dict(expected))


@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupCosineLR"])
def test_an_added_group_resumes_on_its_own_schedule(ranks, kind, tmp_path):
    params = {"warmup_num_steps": 10, "warmup_type": "linear"}
    params |= {"total_num_steps": 20} if "Cosine" in kind else {}
    config = config_for(2, scheduler={"type": kind, "params": params})

    def rates(resumes):
        with engine_for(seeded(partly_frozen), config, without_stem(adamw)) as engine:
            add_group(engine.module, engine.optimizer)
            if resumes:
                engine.load_checkpoint(tmp_path)
            else:
                train_engine(engine, plain_loss, 3)
                engine.save_checkpoint(tmp_path)
            train_engine(engine, plain_loss, 2)
            return engine.get_lr()

    assert ranks(1).run(rates, False) == ranks(1).run(rates, True)


def test_a_frozen_parameter_resumes_with_its_master_under_an_optimizer_without_state(
    ranks, tmp_path
):
    def check():
        masters = []
        for resumes in (False, True):
            model = seeded(Net)
            model.head.requires_grad_(not resumes)
            with engine_for(model, config_for(2, **BF16), torch.optim.SGD) as engine:
                if resumes:
                    engine.load_checkpoint(tmp_path)
                else:
                    train_engine(engine, plain_loss, 2)
                    engine.save_checkpoint(tmp_path)
                masters.append(full_weights(model))
        assert_same(*masters)

    ranks(2).run(check)
