"""The config's optimizers and the script's own, on pieces."""

import copy
import functools

import pytest
import torch
from torch import optim

import zerocore
from tests.parity import (
    STAGES,
    Net,
    adamw,
    assert_same_weights,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
    seeded,
    train_engine,
    train_reference,
)
from zerocore.errors import ConfigError, UnsupportedError
from zerocore.optim.adam import ShardAdam
from zerocore.optim.lion import Lion

ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", ADAM, functools.partial(optim.AdamW, **ADAM)),
        ("Adam", ADAM | {"adam_w_mode": False}, functools.partial(optim.Adam, **ADAM)),
        ("adamw", {"eps": 1e-3}, functools.partial(optim.AdamW, eps=1e-3, weight_decay=0)),
        (
            "AdamW",
            {"lr": 0.1, "eps": 0.1, "torch_adam": True},
            functools.partial(optim.AdamW, lr=0.1, eps=0.1),
        ),
        ("AdamW", ADAM | {"amsgrad": True}, functools.partial(optim.AdamW, **ADAM, amsgrad=True)),
        ("Lion", {"lr": 0.01}, functools.partial(Lion, lr=0.01)),
        ("Adagrad", {"eps": 1e-3}, functools.partial(optim.Adagrad, eps=1e-3)),
        ("SGD", {"lr": 0.1, "momentum": 0.9}, functools.partial(optim.SGD, lr=0.1, momentum=0.9)),
        ("RMSprop", {"eps": 1e-2}, functools.partial(optim.RMSprop, eps=1e-2)),
    ],
)
def test_from_the_config(ranks, kind, params, expected):
    def check():
        reference = seeded(Net)
        train_reference(reference, plain_loss, expected(reference.parameters()), steps=3)
        for stage in (0, 3):
            config = config_for(stage, optimizer={"type": kind, "params": params})
            with engine_for(seeded(Net), config, make_optimizer=None) as engine:
                train_engine(engine, plain_loss, steps=3)
                assert_same_weights(engine.module, reference)

    ranks(2).run(check)


@pytest.mark.parametrize(
    "kind", [optim.ASGD, optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam]
)
def test_any_elementwise_optimizer(ranks, kind):
    ranks(3).run(check_parity, Net, config_for(3), make_optimizer=kind)


def test_other_refusals(ranks):
    def check():
        for kind, message in [(optim.LBFGS, "closure"), (optim.SparseAdam, "dense")]:
            with pytest.raises(UnsupportedError, match=message):
                zerocore.initialize(model=Net(), optimizer=kind, config=config_for(0))
        with pytest.raises(ConfigError, match="Did you mean AdamW"):
            zerocore.initialize(model=Net(), config=config_for(0, optimizer={"type": "AdamWW"}))

    ranks(2).run(check)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [functools.partial(optim.AdamW, eps=1e-3), optim.SGD])
@pytest.mark.parametrize("stage", STAGES)
def test_own_groups_and_scheduler(ranks, stage, kind):
    def build(model):
        matrices = [p for p in model.parameters() if p.ndim > 1]
        vectors = [p for p in model.parameters() if p.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.2}, {"params": vectors, "lr": 0.03}]
        optimizer = kind(groups, lr=0.01, weight_decay=0)
        return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def check():
        reference, model = seeded(Net), seeded(Net)
        optimizer, scheduler = build(reference)
        train_reference(reference, plain_loss, optimizer, 3, after_step=scheduler.step)
        optimizer, scheduler = build(model)
        groups = list(optimizer.param_groups)
        with engine_for(
            model, config_for(stage), lambda _: optimizer, lr_scheduler=scheduler
        ) as engine:
            train_engine(engine, plain_loss, 3)
            assert_same_weights(model, reference)
            assert all(a is b for a, b in zip(groups, engine.optimizer.param_groups, strict=True))
            assert isinstance(engine.train_state.optimizer, ShardAdam) == (kind is not optim.SGD)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 3])
def test_existing_state_and_state_dict_carry_on(ranks, stage):
    def check():
        reference, model = seeded(Net), seeded(Net)
        optimizers = adamw(reference.parameters()), adamw(model.parameters())
        for each, optimizer in zip((reference, model), optimizers, strict=True):
            train_reference(each, plain_loss, optimizer, 2)
        train_reference(reference, plain_loss, optimizers[0], 1)
        with engine_for(model, config_for(stage), lambda _: optimizers[1]) as engine:
            saved = copy.deepcopy(engine.optimizer.state_dict())
            for state in engine.optimizer.state.values():
                state["exp_avg"].fill_(9)
            engine.optimizer.load_state_dict(saved)
            train_engine(engine, plain_loss, 1)
            assert_same_weights(model, reference)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_a_parameter_outside_the_model_is_trained(ranks, stage):
    def check():
        model, outside = seeded(Net), torch.nn.Parameter(torch.ones(3))
        optimizer = optim.SGD([*model.parameters(), outside], lr=1)
        config = config_for(stage, gradient_clipping=0)
        with engine_for(model, config, lambda _: optimizer) as engine:
            engine.backward(plain_loss(engine, 0, 0) + outside.sum() * engine.global_rank)
            engine.step()
        assert outside.tolist() == [0.5] * 3

    ranks(2).run(check)
