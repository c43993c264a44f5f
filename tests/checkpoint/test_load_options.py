"""Each `load_*` option, and checkpoints of another model."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.checkpoint.runs import (
    BF16,
    Zoo,
    assert_same,
    save_trained,
    started,
    state_of,
    train,
    weights_of,
)
from tests.parity import config_for, sgd
from tests.ranks import logged
from zerocore.errors import CheckpointError


def masters(state):
    return {key: value for key, value in state.items() if "master" in key}


def stand_still(engine):
    """One step that changes no weight, unless a master is out of date."""
    engine.optimizer.param_groups[0]["lr"] = 0.0
    train(engine, 1)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("option", [{"load_module_only": True}, {"load_optimizer_states": False}])
def test_weights_without_optimizer_state_survive_the_next_step(ranks, tmp_path, stage, option):
    def run():
        saved = save_trained(tmp_path, config_for(2, **BF16), steps=5)
        with started(config_for(stage, **BF16), seed=1) as engine:
            train(engine, 2)
            own_lr = engine.get_lr()
            engine.load_checkpoint(tmp_path, **option)
            assert not any(engine.optimizer.state.values())
            progress = engine.global_steps, engine.lr_scheduler.last_epoch, engine.get_lr()
            assert progress == (
                (2, 2, own_lr) if "load_module_only" in option else (5, 5, saved["lr"])
            )
            stand_still(engine)
            assert_same(masters(state_of(engine)), masters(saved))

    ranks(2).run(run)


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_from_load_state_dict_are_saved_and_survive_a_step(ranks, tmp_path, stage):
    def run():
        torch.manual_seed(5)
        other = Zoo().bfloat16()
        expected = {name: p.detach().cpu() for name, p in other.named_parameters()}
        with started(config_for(stage, **BF16)) as engine:
            train(engine, 1)
            engine.module.load_state_dict(other.state_dict())
            engine.save_checkpoint(tmp_path)
            stand_still(engine)
            assert_same(weights_of(engine), expected)
            train(engine, 1)
            engine.load_checkpoint(tmp_path)
            assert_same(weights_of(engine), expected)

    ranks(2).run(run)


def test_a_new_schedule_keeps_its_own_rate(ranks, tmp_path):
    def run():
        saved = save_trained(tmp_path, steps=5)
        with started(config_for(2), scheduler=partial(torch.optim.lr_scheduler.LinearLR)) as engine:
            own_lr = engine.get_lr()
            with pytest.raises(CheckpointError, match=r"MultiStepLR.*load_lr_scheduler_states"):
                engine.load_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path, load_lr_scheduler_states=False)
            assert engine.lr_scheduler.last_epoch == 0
            assert_same(state_of(engine), saved | {"lr": own_lr})

    ranks(2).run(run)


def test_another_optimizer_or_none(ranks, tmp_path):
    def run():
        saved = save_trained(tmp_path)
        with started(config_for(2), make_optimizer=sgd) as engine:
            with pytest.raises(
                CheckpointError, match=r"was Adam .* now SGD.*load_optimizer_states"
            ):
                engine.load_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path, load_optimizer_states=False)
            expected = weights_of(engine)
        assert_same(expected["gain"], saved["gain", "master"])
        with started(config_for(3), seed=1, make_optimizer=None, scheduler=None) as engine:
            engine.load_checkpoint(tmp_path)
            assert_same(weights_of(engine), expected)
            engine.save_checkpoint(tmp_path)
        with started(config_for(1), seed=2) as engine, logged() as messages:
            engine.load_checkpoint(tmp_path)
            assert_same(weights_of(engine), expected)
        return messages

    assert "has no optimizer state" in " ".join(ranks(2).run(run)[0])


def test_group_settings_follow_their_parameters(ranks, tmp_path):
    def grouped(first, second):
        def make(parameters):
            parameters = list(parameters)
            groups = [{"params": parameters[first]}, {"params": parameters[second]}]
            return torch.optim.AdamW(groups)

        return started(config_for(1), make_optimizer=make, scheduler=None)

    def run():
        with grouped(slice(4), slice(4, None)) as engine:
            engine.optimizer.param_groups[0].update(lr=0.25, betas=(0.5, 0.6))
            engine.save_checkpoint(tmp_path)
        with grouped(slice(4, None), slice(4)) as engine:
            engine.load_checkpoint(tmp_path)
            assert engine.get_lr() == [1e-3, 0.25]
            assert engine.optimizer.param_groups[1]["betas"] == (0.5, 0.6)
        refusal = pytest.raises(CheckpointError, match="share a parameter group")
        with grouped(slice(6), slice(6, None)) as engine, refusal:
            engine.load_checkpoint(tmp_path)

    ranks(1).run(run)


@pytest.mark.parametrize("stage", [2, 3])
def test_without_frozen_parameters(ranks, tmp_path, stage):
    def run():
        saved = save_trained(tmp_path, config_for(stage), exclude_frozen_parameters=True)
        with started(config_for(stage), seed=1) as engine:
            own = {name: w for name, w in weights_of(engine).items() if "blocks.1" in name}
            with pytest.raises(CheckpointError, match=r"lacks blocks.1.norm.*strict=False"):
                engine.load_checkpoint(tmp_path)
            with logged() as messages:
                engine.load_checkpoint(tmp_path, load_module_strict=False)
            assert_same(state_of(engine), saved | own)
            assert not messages

    ranks(2).run(run)


def changed(name, make):
    def make_model():
        model = Zoo()
        setattr(model, name, make())
        return model

    return make_model


@pytest.mark.parametrize(
    ("make_model", "strict", "message"),
    [
        (changed("extra", lambda: nn.Linear(2, 2)), True, "checkpoint lacks extra.weight"),
        (changed("unused", lambda: None), True, "model lacks unused.weight, unused.bias"),
        (changed("unused", lambda: nn.Linear(5, 3)), False, r"unused.weight has shape \[5, 3\]"),
        (lambda: nn.Sequential(Zoo()), False, "No name matches"),
    ],
)
def test_another_model_is_refused_untouched(ranks, tmp_path, make_model, strict, message):
    def run():
        save_trained(tmp_path, steps=1)
        with started(config_for(3), seed=1, make_model=make_model) as engine:
            before = state_of(engine)
            with pytest.raises(CheckpointError, match=message):
                engine.load_checkpoint(tmp_path, load_module_strict=strict)
            assert_same(state_of(engine), before)

    ranks(2).run(run)


def test_a_loose_load_keeps_and_names_what_is_new(ranks, tmp_path):
    def run():
        saved, make_model = save_trained(tmp_path), changed("extra", lambda: nn.Linear(2, 2))
        with started(config_for(3), seed=1, make_model=make_model) as engine, logged() as messages:
            before = state_of(engine)
            engine.load_checkpoint(tmp_path, load_module_strict=False)
            assert_same(state_of(engine), before | saved)
        return messages

    assert "lacks extra.weight, extra.bias" in ranks(2).run(run)[0][0]


@pytest.mark.parametrize("stage", [1, 3])
def test_custom_load_fn_decides_on_the_weights(ranks, tmp_path, stage):
    def all_but_the_gain(src, dst):
        assert src["head.weight"].dtype == torch.bfloat16
        dst.load_state_dict(src | {"gain": torch.tensor(4.0)})

    def run():
        saved = save_trained(tmp_path, config_for(2, **BF16))
        with started(config_for(stage, **BF16), seed=1) as engine:
            engine.load_checkpoint(tmp_path, custom_load_fn=all_but_the_gain)
            assert_same(state_of(engine), saved | {("gain", "master"): torch.tensor(4.0).cpu()})

    ranks(2).run(run)
