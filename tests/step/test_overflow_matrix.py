"""Stage and offload x precision x clipping x {finite, Inf, NaN on one rank}, on real ranks."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parity import PLACEMENTS, STAGES, TRANSPORTS, adamw, config_for, engine_for, full_weights
from tests.ranks import logged
from zerocore.errors import NonFiniteGradientError
from zerocore.step.overflow import Verdict, overflow_policy
from zerocore.utils import safe_get_full_optimizer_state

PRECISIONS = {
    "fp32": {},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}},
    "fp16-static": {"fp16": {"enabled": True, "loss_scale": 16}},
    "bf16": {"bf16": {"enabled": True}},
    "bf16-opt-out": {"bf16": {"enabled": True, "check_grad_overflow": False}},
}


class Probe(nn.Module):
    """Its gradient is its input, so every number is known and representable."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(40))
        self.second = nn.Parameter(torch.ones(24))

    def forward(self, gradient):
        return (torch.cat([self.first, self.second]).float() * gradient).sum()


def gradient_of(rank, poison=None):
    gradient = (torch.arange(64.0) % 8 - 3) * (rank + 1) / 4
    if poison is not None and rank == 1:
        gradient[41] = poison  # In `second`, and in rank 0's or rank 1's shard by stage.
    return gradient


def step(engine, poison=None):
    engine.backward(engine(gradient_of(dist.get_rank(), poison)))
    engine.step()


def flat_weights(engine):
    return torch.cat(list(full_weights(engine.module).values()))


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5)


def check_applied(config, clipping, poison):
    mean = (gradient_of(0, poison) + gradient_of(1, poison)) / 2
    with engine_for(Probe(), config, plain_sgd) as engine, logged() as warnings:
        step(engine, poison)
        assert engine.was_step_applied() and engine.skipped_steps == 0
        torch.testing.assert_close(engine.get_global_grad_norm(), mean.norm(), equal_nan=True)
        if clipping and poison is None:
            expected = 1 - 0.5 * mean / (mean.norm() + 1e-6)
            torch.testing.assert_close(flat_weights(engine), expected, rtol=0, atol=2e-7)
        else:
            exact = {"rtol": 0, "atol": 0, "equal_nan": True}
            torch.testing.assert_close(flat_weights(engine), 1 - 0.5 * mean, **exact)
        step(engine, poison)
    warned = poison is not None and dist.get_rank() == 0
    assert ["second (from rank 1)" in warning for warning in warnings] == [True] * warned


def check_skipped(config, poison, is_dynamic):
    config = config | {"scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}}
    with engine_for(Probe(), config, adamw) as engine, logged() as warnings:

        def state():
            moments = [
                safe_get_full_optimizer_state(parameter, key)
                for parameter in engine.parameters()
                for key in ("exp_avg", "exp_avg_sq")
            ]
            return flat_weights(engine), moments, engine.get_lr(), engine.lr_scheduler.last_epoch

        step(engine)
        before, scale = state(), engine.optimizer.cur_scale
        step(engine, poison)
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        assert not engine.was_step_applied() and engine.optimizer.overflow
        assert (engine.global_steps, engine.skipped_steps, engine.global_samples) == (2, 1, 16)
        torch.testing.assert_close(engine.get_global_grad_norm().item(), poison, equal_nan=True)
        assert engine.optimizer.cur_scale == (scale / 2 if is_dynamic else scale)

        step(engine)  # The bad gradient is gone, and the new scale is divided out.
        assert engine.was_step_applied() and not engine.optimizer.overflow
        torch.testing.assert_close(engine.get_global_grad_norm(), (gradient_of(0) * 1.5).norm())
    if dist.get_rank() == 0:
        (warning,) = warnings
        assert "second (from rank 1)" in warning and "first" not in warning


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_matrix(ranks, stage, zero, precision):
    def check():
        cases = itertools.product([0, 1], [None, math.inf, math.nan])
        for (clipping, poison), same_host in zip(cases, itertools.cycle(TRANSPORTS)):
            options = {"gradient_clipping": clipping, "same_host_transport": same_host}
            config = config_for(stage, zero=zero, **options, **PRECISIONS[precision])
            if poison is None or precision == "bf16-opt-out":
                check_applied(config, clipping, poison)
            else:
                check_skipped(config, poison, is_dynamic=precision == "fp16")

    ranks(2).run(check)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_huge_finite_gradient_is_clipped(ranks, stage, precision):
    def check():
        with engine_for(Probe(), config_for(stage, **PRECISIONS[precision]), plain_sgd) as engine:
            step(engine, 2.0**85)
            assert engine.get_global_grad_norm() == 2.0**84
            expected = torch.ones(64).index_fill(0, torch.tensor([41]), 0.5)
            torch.testing.assert_close(flat_weights(engine), expected)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_endless_nan_raises_on_every_rank(ranks, stage):
    def check():
        # Two of the skips lower the scale, and so do not count.
        fp16 = {"enabled": True, "initial_scale_power": 2, "hysteresis": 1}
        cases = [
            ({"max_consecutive_skips": 3}, 2, "3 steps in a row"),
            ({"fp16": fp16, "max_consecutive_skips": 2}, 2 if stage else 3, "minimum|in a row"),
        ]
        for options, survived, message in cases:
            with engine_for(Probe(), config_for(stage, **options)) as engine:
                for _ in range(survived):
                    step(engine, math.nan)
                with pytest.raises(NonFiniteGradientError, match=message) as raised:
                    step(engine, math.nan)
                assert "second (from rank 1)" in str(raised.value)
        with engine_for(Probe(), config_for(stage, max_consecutive_skips=0)) as engine, logged():
            for _ in range(52):
                step(engine, math.nan)
            assert engine.skipped_steps == 52

    ranks(2).run(check)


def test_the_norm_is_right_on_steps_where_the_scale_grows(ranks):
    def check():
        fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 3}
        with engine_for(Probe(), config_for(2, fp16=fp16)) as engine:
            scales = []
            for _ in range(7):
                step(engine)
                scales.append(engine.optimizer.cur_scale)
                expected = (gradient_of(0) * 1.5).norm()
                torch.testing.assert_close(engine.get_global_grad_norm(), expected)
            assert scales == [8, 8, 8, 16, 16, 16, 32]

    ranks(2).run(check)


def test_policy_never_lets_a_bad_norm_into_the_multiplier():
    assert overflow_policy(8.0, 4.0, 0.0, "fp16") == Verdict(True, 2.0, 0.25)
    assert overflow_policy(8.0, 4.0, 1.0, "fp16").multiplier == pytest.approx(0.125)
    for norm, precision in itertools.product([math.inf, math.nan], ["fp32", "fp16", "bf16"]):
        verdict = overflow_policy(norm, 1.0, 1.0, precision, check_bf16_overflow=False)
        assert (verdict.apply, verdict.multiplier) == (precision == "bf16", 1.0)
