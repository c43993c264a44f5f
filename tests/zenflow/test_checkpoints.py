"""A checkpoint holds both sides, the open window and the pending result, and lands nothing."""

import copy

import pytest
import torch

from tests.parity import full_weights
from tests.zenflow.running import (
    CLOSE,
    EXACT,
    PRECISIONS,
    gradients_at,
    pair_for,
    probe_engine,
    slow_down,
    train,
    whole_state,
    zenflow_config,
)
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint
from zerocore.utils import safe_get_full_optimizer_state

MID_WINDOW, END = 6, 14  # At the first a result is pending, and the next window has one step.


def finish(engine, first_step):
    train(engine, range(first_step, END))
    engine.flush()
    return full_weights(engine.module)


def save_at(step, config, folder):
    """The final weights of a run that saves on its way."""
    with probe_engine(config) as engine:
        train(engine, range(step - 2))
        slow_down(engine, seed=step)
        train(engine, range(step - 2, step))
        engine.save_checkpoint(folder)
        return finish(engine, step)


def resume_at(step, config, folder):
    with probe_engine(config) as engine:
        train(engine, range(50, 56))  # The load must discard this window, and a pending result.
        engine.load_checkpoint(folder)
        return finish(engine, step)


def without_zenflow(config):
    return config | {"zero_optimization": config["zero_optimization"] | {"zenflow": None}}


def adam_state(engine):
    keys = ("exp_avg", "exp_avg_sq")
    return [safe_get_full_optimizer_state(p, key) for p in engine.parameters() for key in keys]


@pytest.mark.parametrize(
    ("stage", "offload_param", "precision", "step", "zenflow"),
    [
        (1, False, "fp32", MID_WINDOW, {"offload": True}),
        (2, False, "bf16", MID_WINDOW, {"compensate_interval": True}),
        (3, False, "fp16", MID_WINDOW, {}),
        (3, True, "bf16", MID_WINDOW, {"offload": True}),
        (2, False, "fp32", 7, {"update_interval": "auto"}),
        (2, False, "fp32", 2, {"overlap_step": False, "full_warm_up_rounds": 3}),
    ],
)
def test_resumes_bit_for_bit(ranks, tmp_path, stage, offload_param, precision, step, zenflow):
    def check():
        config = zenflow_config(stage, offload_param, zenflow=zenflow, **PRECISIONS[precision])
        with probe_engine(config) as engine:
            unbroken = finish(engine, 0)
        torch.testing.assert_close(save_at(step, config, tmp_path), unbroken, **EXACT)
        torch.testing.assert_close(resume_at(step, config, tmp_path), unbroken, **EXACT)

    ranks(2).run(check)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_loads_on_another_world_size_and_stage(ranks, tmp_path, precision):
    options = {"gradient_clipping": 0, **PRECISIONS[precision]}  # Or the norm's rounding differs.
    expected, _ = ranks(2).run(save_at, MID_WINDOW, zenflow_config(2, **options), tmp_path)
    for size, stage in [(1, 1), (3, 3)]:
        config = zenflow_config(stage, **options)
        for weights in ranks(size).run(resume_at, MID_WINDOW, config, tmp_path):
            torch.testing.assert_close(weights, expected, **EXACT)


@pytest.mark.parametrize(("stage", "overlap"), [(2, False), (2, True), (3, True)])
def test_exports_have_every_step_and_land_none(ranks, tmp_path, stage, overlap):
    def check():
        config = zenflow_config(
            stage, zenflow={"overlap_step": overlap, "compensate_interval": stage == 3}
        )
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        with pair_for(config) as pair:
            for step in range(MID_WINDOW):
                pair.step(gradients_at(step))
            pair.engine.save_16bit_model(tmp_path, "model.bin")
            pair.engine.save_checkpoint(tmp_path)
            pair.assert_same_weights()
            current = full_weights(pair.engine.module)
            pair.flush()
            return full_weights(pair.engine.module), current

    flushed, current = ranks(2).run(check)[0]
    assert not torch.allclose(flushed["wide"], current["wide"])
    torch.testing.assert_close(dict(torch.load(tmp_path / "model.bin")), flushed, **EXACT)
    torch.testing.assert_close(get_fp32_state_dict_from_zero_checkpoint(tmp_path), flushed, **EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {"load_module_only": True},
        {"custom_load_fn": lambda src, dst: dst.load_state_dict(src)},
    ],
)
def test_a_load_of_the_weights_has_every_step_once(ranks, tmp_path, options):
    def check():
        with probe_engine(zenflow_config()) as engine:
            train(engine, range(MID_WINDOW))
            engine.save_checkpoint(tmp_path)
            engine.flush()
            flushed = full_weights(engine.module)
        with probe_engine(zenflow_config()) as engine:
            engine.load_checkpoint(tmp_path, **options)
            engine.flush()
            torch.testing.assert_close(full_weights(engine.module), flushed, **EXACT)

    ranks(2).run(check)


def test_plain_adam_and_zenflow_load_each_other(ranks, tmp_path):
    def check():
        config = zenflow_config(zenflow={"full_warm_up_rounds": 0})
        with pair_for(config) as pair:  # The reference takes the same two steps as warm-up.
            pair.serial.settings = pair.serial.settings | {"full_warm_up_rounds": 2}
            with probe_engine(without_zenflow(config)) as plain:
                train(plain, range(2))
                plain.save_checkpoint(tmp_path / "plain")
            for step in range(2):
                pair.step_reference(gradients_at(step))
                pair.engine.lr_scheduler.step()
            pair.engine.load_checkpoint(tmp_path / "plain")
            for step in range(2, MID_WINDOW):
                pair.step(gradients_at(step))
            pair.assert_same_masters()
            pair.engine.save_checkpoint(tmp_path / "zenflow")
            moments = adam_state(pair.engine)
        for matrix in pair.serial.matrices.values():
            matrix.land()
        with probe_engine(without_zenflow(config)) as plain:
            plain.load_checkpoint(tmp_path / "zenflow")
            torch.testing.assert_close(adam_state(plain), moments, **EXACT)
            torch.testing.assert_close(full_weights(plain.module), pair.serial.weights(), **CLOSE)
            for state in plain.optimizer.state.values():
                assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
            train(plain, [MID_WINDOW])

    ranks(2).run(check)


def test_the_optimizers_own_state_dict(ranks):
    def check():
        with probe_engine(zenflow_config(**PRECISIONS["bf16"])) as engine:
            train(engine, range(MID_WINDOW))
            before = whole_state(engine)
            saved = [copy.deepcopy(each.state_dict()) for each in (engine.module, engine.optimizer)]
            train(engine, range(3))
            engine.module.load_state_dict(saved[0])
            engine.optimizer.load_state_dict(saved[1])
            torch.testing.assert_close(whole_state(engine), before, **EXACT)

    ranks(2).run(check)
