"""Loss, norm and weights equal single-process PyTorch's."""

import pytest
import torch

from tests.parity import STAGES, TRANSPORTS, Net, adamw, check_parity, config_for, sgd


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_stage_and_size(ranks, size, stage, same_host):
    for optimizer, gas, clipping in [(sgd, 1, 0), (sgd, 3, 1.0), (adamw, 2, 0.1)]:
        config = config_for(stage, gas, gradient_clipping=clipping, same_host_transport=same_host)
        ranks(size).run(check_parity, Net, config, make_optimizer=optimizer)


@pytest.mark.parametrize("stage", STAGES)
def test_default_buckets(ranks, stage):
    config = config_for(stage) | {"zero_optimization": {"stage": stage}}
    ranks(2).run(check_parity, Net, config, make_optimizer=adamw)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("prefetch", [0, 1, 10**6])
def test_overlap_and_prefetch(ranks, overlap, prefetch):
    zero = {"overlap_comm": overlap, "stage3_prefetch_bucket_size": prefetch}
    ranks(2).run(check_parity, Net, config_for(3, zero=zero, same_host_transport=False))


@pytest.mark.parametrize("stage", STAGES)
def test_loss_backward(ranks, stage):
    ranks(2).run(check_parity, Net, config_for(stage, 2), backward=lambda _, loss: loss.backward())


@pytest.mark.parametrize("stage", STAGES)
def test_backward_from_an_output_gradient(ranks, stage):
    def backward(engine, loss):
        (loss * torch.ones(2)).backward(torch.tensor([0.25, 0.75]))

    ranks(2).run(check_parity, Net, config_for(stage, 2), backward=backward)


@pytest.mark.parametrize("stage", STAGES)
def test_several_backward_calls_before_a_step(ranks, stage):
    def backward(engine, loss):
        engine.backward(loss * 0.25, retain_graph=True)
        engine.backward(loss * 0.75)

    ranks(3).run(check_parity, Net, config_for(stage, 2), backward=backward)


@pytest.mark.parametrize("stage", STAGES)
def test_script_divides_by_gas_itself(ranks, stage):
    def backward(engine, loss):
        assert engine.backward(loss / 4, scale_wrt_gas=False) == loss / 4

    ranks(2).run(check_parity, Net, config_for(stage, 4), backward=backward)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_model_built_under_init(ranks, size, stage):
    ranks(size).run(check_parity, Net, config_for(stage), init=True)
