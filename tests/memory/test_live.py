"""Memory reports of a running engine, and out-of-memory errors."""

import logging

import pytest
import torch

import zerocore
from benchmarks.memory import PLACEMENTS, config_for
from tests.parity import TRANSPORTS, Net, engine_for, plain_loss, seeded
from tests.ranks import logged
from zerocore.utils import see_memory_usage


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize(("stage", "offloads"), PLACEMENTS)
def test_report_agrees_with_the_plan(ranks, stage, offloads, same_host):
    def model():
        return torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3)))

    def run():
        with engine_for(model(), config, None) as engine:
            engine.backward(engine(torch.ones(1, 64, dtype=engine.module[0].weight.dtype)).sum())
            engine.step()
            return engine.memory_report()

    config = config_for(1, stage, offloads, False, bf16=same_host)
    config["same_host_transport"] = same_host
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    report = ranks(2).run(run)[0]
    planned = zerocore.memory.plan(model, config=config, ranks=2, ranks_per_host=1)
    assert report.host == planned.host
    assert report.device.gradients == 0  # The update has freed them.
    lasting = planned.device.total - planned.device.gradients
    assert report.device.total - report.device.activations == lasting
    assert report.device.optimizer == planned.device.optimizer
    assert "optimizer state" in str(report) and report.to_dict()["device_peak"] > 0


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_gradient_shards_exist_from_backward_to_the_update(ranks, stage):
    def run():
        model, sizes = torch.nn.Linear(64, 64, bias=False), []
        with engine_for(model, config_for(1, stage, 0, False), None) as engine:
            for _ in range(2):
                loss = engine(torch.ones(1, 64)).sum()
                sizes.append(engine.memory_report().device.gradients)
                engine.backward(loss)
                zerocore.utils.safe_get_local_grad(model.weight)  # It waits for the reduction.
                sizes.append(engine.memory_report().device.gradients)
                engine.step()
        return sizes

    assert ranks(2).run(run)[0] == [0, 64 * 64 * 4 // (2 if stage else 1)] * 2


def test_report_follows_activations_and_local_sums(ranks):
    def run():
        model = torch.nn.Linear(16, 16, bias=False)
        with engine_for(model, config_for(1, 1, 0, False, accumulate=2), None) as engine:
            before = engine.memory_report().device
            loss = engine(torch.ones(2**20, 16)).sum()  # Backward needs this input of 64 MiB.
            during = engine.memory_report().device
            engine.backward(loss)
            return before, during, engine.memory_report().device

    before, during, after = ranks(1).run(run)[0]
    assert during.activations - before.activations == pytest.approx(2**26, rel=0.2)
    assert (before.gradients, after.gradients) == (0, 16 * 16 * 4)


def exhaust_the_allocator(*_):
    torch.empty(2**60, dtype=torch.uint8)


def raise_device_error(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("fail", [exhaust_the_allocator, raise_device_error])
@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("forward", "activation_checkpointing"),
        ("backward", "checkpointing"),
        ("step", "stage to 2"),
    ],
)
def test_out_of_memory_keeps_its_type_and_gains_advice(ranks, call, advice, fail):
    def run():
        with pytest.raises(RuntimeError) as plain:
            fail()
        model = seeded(Net)
        with engine_for(model, config_for(4, 1, 0, False)) as engine:
            if call == "forward":
                model.head.register_forward_hook(fail)
            elif call == "backward":
                model.head.weight.register_hook(fail)
            else:
                engine.optimizer.optimizer.register_step_post_hook(fail)
            with pytest.raises(RuntimeError) as caught:
                engine.backward(plain_loss(engine, 0, 0))
                engine.step()
        assert caught.type is plain.type and len(caught.value.args) == 1
        assert str(caught.value).startswith(str(plain.value))
        return str(caught.value)

    message = ranks(2).run(run)[1]
    assert f"out of memory in {call} on rank 1" in message
    assert "optimizer state" in message and advice in message


def test_other_errors_are_left_alone(ranks):
    def run():
        with engine_for(Net(), config_for(4, 0, 0, False)) as engine:
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
                engine(torch.ones(4, 7))
            return str(caught.value)

    assert "zerocore" not in ranks(1).run(run)[0]


def test_see_memory_usage_speaks_only_when_forced():
    with logged(logging.INFO) as messages:
        see_memory_usage("quiet")
        see_memory_usage("before step", force=True)
    assert len(messages) == 1 and messages[0].startswith("before step: ") and "peak" in messages[0]
