"""How often a step stops the host, and how many kernels it launches, on a simulated GPU."""

import pytest
import torch

from tests.parity import STAGES, adamw, config_for
from tests.streams.scenarios import BF16, STATE, ZENFLOW, recorded_run

FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
# One bucket for the whole model: at stage 3 a block would have its own.
ONE_BUCKET = {"reduce_bucket_size": 10**6, "stage3_param_persistence_threshold": 10**6}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, foreach=True)  # As on a GPU.


def device_waits_of_a_step(config, make_optimizer):
    with recorded_run(config, None, make_optimizer) as run:
        run.train()
        waits = run.recorder.accelerator.device_waits
        waits.clear()
        run.train()
        run.engine.get_global_grad_norm()
        return list(waits)


def launches_of_a_step(config, make_optimizer=adamw, depth=1):
    """By line of the source. A foreach op or one of ours counts as one."""
    with recorded_run(config, None, make_optimizer, depth) as run:
        run.train(2)
        run.recorder.launches.clear()
        run.train()
        return +run.recorder.launches, len(run.engine.train_state.model.trained_buckets)


@pytest.mark.parametrize(
    ("stage", "precision", "make_optimizer"),
    [(0, {}, adamw), (1, FP16, adamw), (2, BF16, sgd), (2, BF16, adamw), (3, BF16, adamw)],
)
def test_without_offload_a_step_waits_once(cpu_ranks, stage, precision, make_optimizer):
    config = config_for(stage, 2, **precision)
    for waits in cpu_ranks(2).run(device_waits_of_a_step, config, make_optimizer):
        assert len(waits) == 1, waits
        assert any(site.startswith("step/norm.py") for site in waits[0])


@pytest.mark.parametrize(
    ("stage", "zero", "make_optimizer"),
    [*((stage, {}, adamw) for stage in STAGES), (2, STATE, adamw), (2, {}, sgd)],
)
def test_launches_do_not_grow_with_parameters(cpu_ranks, stage, zero, make_optimizer):
    # Both models are clipped, which can take a launch.
    config = config_for(stage, zero=zero | ONE_BUCKET, gradient_clipping=1e-3, **BF16)
    few, many = (cpu_ranks(2).run(launches_of_a_step, config, make_optimizer, n) for n in (1, 3))
    for (before, _), (after, buckets) in zip(few, many, strict=True):
        assert before and buckets == 1
        assert dict(after - before) == {}


def test_nor_do_they_under_zenflow(cpu_ranks):
    config = config_for(2, zero=STATE | ONE_BUCKET | {"zenflow": ZENFLOW}, **BF16)
    few, many = (cpu_ranks(1).run(launches_of_a_step, config, adamw, depth) for depth in (1, 3))
    assert many == few


def test_each_bucket_adds_a_few_launches(cpu_ranks):
    """Its pack, its reduction and its accumulation, and at stage 3 up to two gathers."""
    config = config_for(3, **BF16)
    few, many = (cpu_ranks(2).run(launches_of_a_step, config, adamw, n)[0] for n in (1, 3))
    assert 3 <= (many[0].total() - few[0].total()) / (many[1] - few[1]) <= 5
