"""The interval between selections, and the traffic that the settings lead to."""

import pytest
import torch

import zerocore
from benchmarks.zenflow import counted_copies
from tests.parity import Net, adamw, engine_for, seeded
from tests.zenflow.running import (
    PRECISIONS,
    Probe,
    gradients_at,
    probe_engine,
    train,
    zenflow_config,
)
from zerocore.config.zero import ZenFlowConfig
from zerocore.errors import ConfigError
from zerocore.optim.zenflow.schedule import steps_between_selections


@pytest.mark.parametrize(
    ("strategy", "interval", "steps_per_epoch", "expected"),
    [
        ("auto", "auto", None, 100),
        ("auto", "auto", 30, 30),
        ("auto", "auto", 2, 4),
        ("auto", 5, None, 5),
        ("auto", 5, 30, 150),
        ("step", 5, 30, 5),
        ("epoch", 2, 30, 60),
        ("epoch", 1, None, 'Pass training_data to `initialize`, or use "step"'),
        ("epoch", "auto", None, "no loader"),
        ("epoch", 1, 3, "makes 3 step.* at least update_interval, which is 4"),
    ],
)
def test_steps_between_selections(strategy, interval, steps_per_epoch, expected):
    config = ZenFlowConfig(select_strategy=strategy, select_interval=interval, update_interval=4)
    if isinstance(expected, int):
        assert steps_between_selections(config, steps_per_epoch) == expected
    else:
        with pytest.raises(ConfigError, match=expected):
            steps_between_selections(config, steps_per_epoch)


def test_an_epoch_is_the_engines_loader(ranks):
    def check():
        config = zenflow_config(gas=2, zenflow={"select_strategy": "epoch", "select_interval": 1})
        with engine_for(seeded(Net), config, adamw, training_data=torch.ones(80, 8)) as engine:
            assert engine.train_state.optimizer.selection_interval == 80 // (2 * 4 * 2)

    ranks(2).run(check)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, False)])
def test_transfers_per_step(ranks, precision, stage, offload):
    shapes = {"first": (16, 40), "second": (32, 20)}

    def check():
        zenflow = {"topk_ratio": 0.1, "update_interval": 4, "select_interval": 100}
        zenflow |= {"full_warm_up_rounds": 0, "offload": offload}
        config = zenflow_config(stage, gas=stage, zenflow=zenflow, **PRECISIONS[precision])
        with probe_engine(config, Probe(shapes)) as engine, counted_copies() as copied:
            counts = []
            for step in range(12):
                train(engine, [step], lambda step: gradients_at(step, shapes))
                worker = engine.train_state.optimizer.worker
                worker.wait([worker.last_addition])
                counts.append(copied.total())
            model = (640 + 640) * (4 if precision == "fp32" else 2)
            moments_each_way = 2 * 4 * 0.1 * (640 + 640) * offload
            assert (counts[11] - counts[3]) / 8 == 1.125 * model + 2 * moments_each_way

    ranks(1).run(check)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_device_has_two_bytes_of_gradient_until_the_update(ranks, stage):
    shapes, owned = {"first": (64, 80), "second": (128, 40)}, 5120

    def model():
        return Probe(shapes)

    def check():
        with probe_engine(config, model()) as engine:
            for step in range(8):
                engine.backward(engine(gradients_at(step, shapes)))
                engine.train_state.model.reducer.drain()
                during = engine.memory_report().device
                engine.step()
            return during, engine.memory_report()

    zenflow = {"topk_ratio": 0.1, "full_warm_up_rounds": 0}
    config = zenflow_config(stage, gas=2, zenflow=zenflow, **PRECISIONS["bf16"])
    config["zero_optimization"]["reduce_bucket_size"] = 5120
    config["optimizer"] = {"type": "AdamW"}
    planned = zerocore.memory.plan(model, config=config, ranks=2, ranks_per_host=1)
    for during, after in ranks(2).run(check):
        assert (during.gradients, after.device.gradients) == (2 * owned, 0)
        assert (after.device.optimizer, after.device.buffers) == (12 * owned // 10, 0)
        assert after.host.total == 26 * owned
        assert (planned.device.optimizer, planned.host) == (after.device.optimizer, after.host)


def test_the_benchmark_runs(ranks):
    def check():
        from benchmarks import zenflow

        return zenflow.main(["--layers=2", "--width=80", "--accumulate=2", "--rounds=1"])

    (results,) = ranks(1).run(check)
    assert results["ZenFlow"]["transfers"] <= 1.15
    assert results["synchronous offload"]["transfers"] == pytest.approx(3, abs=0.05)
