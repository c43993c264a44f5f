"""`zerocore.utils.safe_*`, at every stage, precision and kind of offload."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parity import (
    PLACEMENTS,
    STAGES,
    Net,
    adamw,
    config_for,
    engine_for,
    plain_loss,
    train_engine,
)
from tests.ranks import logged
from zerocore import utils
from zerocore.errors import UsageError

PRECISIONS = [{}, {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 8}}]


def start(config, optimizer):
    layer = nn.Linear(10, 5)
    nn.init.constant_(layer.weight, 1)
    nn.init.constant_(layer.bias, 0)
    return engine_for(layer, config, optimizer)


def forward(engine):
    return engine(torch.ones(10, dtype=engine.module.weight.dtype)).float()


def joined(local, stage):
    """All ranks' slices, end to end."""
    slices = [None] * dist.get_world_size()
    dist.all_gather_object(slices, local.cpu())
    return torch.cat(slices).to(local.device) if stage else local


SETTERS = {
    "full": lambda p, factor: utils.safe_set_full_grad(p, utils.safe_get_full_grad(p) * factor),
    "local": lambda p, factor: utils.safe_set_local_grad(p, utils.safe_get_local_grad(p) * factor),
    "vectorized": lambda p, factor: utils.safe_update_full_grad_vectorized(
        [p], lambda g, _: g * factor
    ),
}


@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_norm_clipping_verdict_and_update_see_an_edited_gradient(ranks, stage, zero):
    def check():
        for precision, edit in itertools.product(PRECISIONS, SETTERS.values()):
            config = config_for(stage, zero=zero, **precision)
            with start(config, lambda p: torch.optim.SGD(p, lr=1)) as engine, logged():
                weight, scale = engine.module.weight, engine.optimizer.cur_scale
                engine.backward(forward(engine).sum() * (1 + 2 * engine.global_rank))
                assert utils.safe_get_full_grad(weight).tolist() == [[2 * scale] * 10] * 5
                edit(weight, 3)
                engine.step()
                norm = math.sqrt(50 * 6**2 + 5 * 2**2)
                assert engine.get_global_grad_norm().item() == pytest.approx(norm)
                expected = torch.full((5, 10), 1 - 6 / norm)
                torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), expected)

                engine.backward(forward(engine).sum())
                edit(weight, math.inf)
                engine.step()
                assert not engine.was_step_applied()

                engine.backward(forward(engine).sum() * math.nan)
                for parameter in engine.parameters():
                    zeros = torch.zeros_like(utils.safe_get_full_grad(parameter))
                    utils.safe_set_full_grad(parameter, zeros)
                engine.step()
                assert engine.was_step_applied() and engine.get_global_grad_norm() == 0

    ranks(2).run(check)


@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_masters_and_optimizer_state(ranks, stage, zero):
    def check():
        for precision, same_host in zip(PRECISIONS, [True, False, True], strict=True):
            config = config_for(stage, zero=zero, same_host_transport=same_host, **precision)
            with start(config, lambda p: torch.optim.Adam(p, 1, (0.5, 0.5), eps=0)) as engine:
                weight = engine.module.weight
                fine = torch.arange(50.0).view(5, 10) % 4 + 1 + 2**-15
                utils.safe_set_full_fp32_param(weight, fine)
                assert torch.equal(utils.safe_get_full_fp32_param(weight), fine)
                torch.testing.assert_close(forward(engine), fine.to(weight.dtype).float().sum(1))

                local = utils.safe_get_local_fp32_param(weight)
                assert torch.equal(joined(local, stage), fine.flatten())
                utils.safe_set_local_fp32_param(weight, local * 2)
                torch.testing.assert_close(
                    forward(engine), fine.to(weight.dtype).float().sum(1) * 2
                )

                engine.backward(forward(engine).sum() * 0)
                utils.safe_set_full_grad(weight, torch.full((5, 10), 2.0**-4))
                utils.safe_set_full_grad(engine.module.bias, torch.full((5,), 2.0**-4))
                engine.step()
                torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), 2 * fine - 1)

                utils.safe_set_full_optimizer_state(weight, fine, "exp_avg")
                local = utils.safe_get_local_optimizer_state(weight, "exp_avg")
                assert torch.equal(joined(local, stage), fine.flatten())
                utils.safe_set_local_optimizer_state(weight, local**2, "exp_avg_sq")
                assert torch.equal(
                    utils.safe_get_full_optimizer_state(weight, "exp_avg_sq"), fine**2
                )

                engine.backward(forward(engine).sum() * 0)
                engine.step()  # m = fine / 2 / 0.75 and v = fine² / 2 / 0.75.
                expected = 2 * fine - 1 - (2 / 3) ** 0.5
                torch.testing.assert_close(utils.safe_get_full_fp32_param(weight), expected)

    ranks(3).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_an_unused_parameter_has_no_gradient_until_one_is_set(ranks, stage):
    def check():
        model = Net()
        with engine_for(model, config_for(stage, gradient_clipping=0)) as engine:
            engine.backward(model.stem(torch.ones(8)).sum() * 0)
            assert utils.safe_get_full_grad(model.head.bias) is None
            utils.safe_set_full_grad(model.head.bias, torch.tensor([3.0, 0, 4]))
            assert utils.safe_get_full_grad(model.head.bias).tolist() == [3, 0, 4]
            engine.step()
            assert engine.get_global_grad_norm() == 5

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_a_call_at_the_wrong_time_says_when_it_is_valid(ranks, stage):
    def check():
        model = Net()
        weight = model.stem.weight
        assert utils.safe_get_full_fp32_param(weight) is None
        with pytest.raises(UsageError, match="valid after `initialize`"):
            utils.safe_get_local_fp32_param(weight)
        with engine_for(model, config_for(stage, 2), adamw) as engine:
            with pytest.raises(UsageError, match="valid after the first step"):
                utils.safe_get_full_optimizer_state(weight, "exp_avg")
            train_engine(engine, plain_loss, 1)
            with pytest.raises(UsageError, match=r"stem.weight\) is valid between backward"):
                utils.safe_get_full_grad(weight)
            with pytest.raises(UsageError, match="exp_avg_sq"):
                utils.safe_get_local_optimizer_state(weight, "momentum")
            with pytest.raises(UsageError, match=r"has shape \[8, 8\]"):
                utils.safe_set_full_fp32_param(weight, torch.ones(3))
            engine.backward(plain_loss(engine, 0, 0))
            if stage < 2:
                with pytest.raises(UsageError, match="window's last backward"):
                    utils.safe_get_local_grad(weight)
            else:
                assert utils.safe_get_full_grad(weight).any()

    ranks(2).run(check)
