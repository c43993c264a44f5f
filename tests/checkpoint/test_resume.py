"""A resumed run equals an unbroken one, bit for bit."""

import pytest
import torch

from tests.checkpoint.runs import (
    BF16,
    FP16,
    OFFLOAD,
    assert_same,
    started,
    state_of,
    train,
    weights_of,
)
from tests.parity import STAGES, TRANSPORTS, config_for, sgd


def check_resume(folder, config, before=3, after=4, stepped=0, **arguments):
    with started(config, **arguments) as engine:  # This run never saves.
        expected = train(engine, before + after)[before:], state_of(engine), engine.micro_steps
        scale = engine.loss_scaler.state_dict()
    with started(config, **arguments) as engine:
        train(engine, before)
        assert engine.save_checkpoint(folder) is True
        assert_same((train(engine, after), state_of(engine), engine.micro_steps), expected)
    with started(config, seed=1, **arguments) as engine:
        train(engine, stepped)
        groups = list(engine.optimizer.param_groups)
        engine.load_checkpoint(folder)
        assert_same((train(engine, after), state_of(engine), engine.micro_steps), expected)
        assert engine.loss_scaler.state_dict() == scale
        assert all(a is b for a, b in zip(groups, engine.optimizer.param_groups, strict=True))


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage(ranks, tmp_path, stage, same_host):
    ranks(2).run(check_resume, tmp_path, config_for(stage, same_host_transport=same_host))


@pytest.mark.parametrize("stage", STAGES)
def test_in_the_middle_of_a_window(ranks, tmp_path, stage):
    ranks(2).run(check_resume, tmp_path, config_for(stage, gas=3, **BF16), before=5, stepped=1)
