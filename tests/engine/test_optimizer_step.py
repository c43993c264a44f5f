"""Scripts that step the optimizer which `initialize` returned."""

import pytest
import torch
import torch.distributed as dist

from tests.parity import STAGES, Net, config_for, engine_for, plain_loss, seeded
from zerocore.utils import safe_get_full_fp32_param

ENDINGS = {
    "engine": lambda engine, is_last: engine.step(),
    "both": lambda engine, is_last: (engine.optimizer.step(), engine.step()),
    "both, reversed": lambda engine, is_last: (engine.step(), engine.optimizer.step()),
    "each micro-batch": lambda engine, is_last: (
        engine.optimizer.step(),
        is_last and engine.lr_scheduler.step(),
    ),
    "each window": lambda engine, is_last: (
        is_last
        and (engine.optimizer.step(), engine.optimizer.zero_grad(), engine.lr_scheduler.step())
    ),
}


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@pytest.mark.parametrize("gas", [1, 2])
@pytest.mark.parametrize("stage", STAGES)
def test_each_way_of_stepping_equals_the_engines(ranks, stage, gas):
    def run(end, skips):
        settings = config_for(stage, gas, gradient_clipping=0.05)
        with engine_for(seeded(Net), settings, lr_scheduler=decay) as engine:
            for index in range(3 * gas):
                if not (skips and (index, dist.get_rank()) == (gas, 1)):
                    engine.backward(plain_loss(engine, dist.get_rank(), index))
                end(engine, index % gas == gas - 1)
            weights = [safe_get_full_fp32_param(each) for each in engine.parameters()]
            return weights, engine.global_steps, engine.micro_steps, engine.get_lr()

    def check():
        for name, end in ENDINGS.items():
            skips = name != "each window" and gas == 1
            torch.testing.assert_close(run(end, skips), run(ENDINGS["engine"], skips), msg=name)

    ranks(2).run(check)


def test_it_skips_an_overflow_and_runs_a_closure(ranks):
    def check():
        with engine_for(seeded(Net), config_for(2)) as engine:
            before = safe_get_full_fp32_param(engine.module.head.weight)
            factor = float("inf") if dist.get_rank() else 1.0
            loss = engine.optimizer.step(lambda: engine.backward(plain_loss(engine, 0, 0) * factor))
            assert loss.isinf() == bool(dist.get_rank())
            assert engine.optimizer.overflow and engine.skipped_steps == 1
            assert torch.equal(before, safe_get_full_fp32_param(engine.module.head.weight))

    ranks(2).run(check)
