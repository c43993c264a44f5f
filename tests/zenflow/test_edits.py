"""What the script does to weights, gradients and state between steps holds under ZenFlow."""

import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.parity import full_weights
from tests.zenflow.running import (
    CLOSE,
    EXACT,
    PLACEMENTS,
    PRECISIONS,
    Probe,
    gradients_at,
    pair_for,
    probe_engine,
    share_of,
    train,
    two_groups,
    zenflow_config,
)
from zerocore import utils
from zerocore.zero.store import Tier


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "offload_param"), PLACEMENTS)
def test_edits_in_place_survive_and_a_pending_change_goes_on_top(
    ranks, stage, offload_param, precision
):
    def edit(pair, row, through_data):
        parameter, matrix = pair.engine.module.wide, pair.serial.matrices["wide"]
        with zerocore.zero.GatheredParameters([parameter], modifier_rank=0), torch.no_grad():
            (parameter.data if through_data else parameter)[row] = 5 + row
        if matrix.pending is not None:
            matrix.pending[row] += 5 + row - matrix.master[row, ~matrix.selected]
        matrix.master[row] = 5 + row

    def check():
        for overlap in (False, True) if stage == 2 else (True,):
            zenflow = {"overlap_step": overlap}
            config = zenflow_config(stage, offload_param, zenflow=zenflow, **PRECISIONS[precision])
            with pair_for(config) as pair:
                for step in range(14):
                    if step % 3 == 0:
                        edit(pair, row=step // 3, through_data=step % 2 == overlap)
                    pair.step(gradients_at(step))
                    pair.assert_same_weights()
                pair.flush()

    ranks(2).run(check)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "offload_param"), PLACEMENTS[1::2])
def test_getters_and_setters(ranks, stage, offload_param, precision):
    def check():
        wide_sums = {"data_types": {"grad_accum_dtype": "fp32"}} if offload_param else {}
        config = zenflow_config(stage, offload_param, **PRECISIONS[precision] | wide_sums)
        with pair_for(config) as pair:
            engine, value = pair.engine, gradients_at(99)["wide"] / 7  # Not a 16-bit number.
            parameter, matrix = engine.module.wide, pair.serial.matrices["wide"]
            for step in range(6):
                pair.step(gradients_at(step))
            moment = utils.safe_get_full_optimizer_state(parameter, "exp_avg_sq")
            torch.testing.assert_close(moment, matrix.v, **CLOSE)
            utils.safe_set_full_optimizer_state(parameter, value, "exp_avg")
            matrix.m = value.clone()

            stored = value if wide_sums else value.to(parameter.dtype).float()
            pair.step_reference(gradients_at(6) | {"wide": stored})
            engine.backward(engine(share_of(gradients_at(6))))
            utils.safe_set_full_grad(parameter, value)
            engine.step()
            pair.assert_same_masters()

            utils.safe_set_full_fp32_param(parameter, value)
            pair.serial.flush()
            matrix.master = value.clone()
            for step in range(7, 12):
                pair.assert_same_weights()
                pair.step(gradients_at(step))
            pair.flush()

    ranks(2).run(check)


def test_one_rank_sets_its_local_parameter(ranks):
    def check():
        model = Probe()
        zerocore.mark_local(model.wide)
        with probe_engine(zenflow_config(), model) as engine:
            train(engine, range(6))
            if dist.get_rank() == 0:
                utils.safe_set_full_fp32_param(model.wide, torch.full((5, 23), 9.0))
            engine.flush()
            assert bool((model.wide - 9).abs().max() < 0.1) == (dist.get_rank() == 0)

    ranks(2).run(check)


def test_offload_states_takes_the_selected_columns_off_the_device(ranks):
    def on_device(engine):
        tensors = engine.train_state.optimizer.other_tensors()
        return sum(tensor.nbytes for _, tier, tensor in tensors if tier is Tier.DEVICE)

    def check():
        with pair_for(zenflow_config(3, **PRECISIONS["bf16"])) as pair:
            for step in range(9):
                pair.step(gradients_at(step))
                if step in (2, 4, 5):
                    assert on_device(pair.engine) > 0
                    pair.engine.offload_states()
                    assert on_device(pair.engine) == 0
                    pair.engine.reload_states()
            pair.flush()

    ranks(2).run(check)


def test_state_from_before_initialize_is_kept(ranks):
    def run(config):
        model = Probe()
        optimizer = two_groups(model.parameters())
        model(gradients_at(9)).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine, *_ = zerocore.initialize(model=model, optimizer=optimizer, config=config)
        train(engine, range(2))
        weights = full_weights(model)
        engine.destroy()
        return weights

    def check():
        config = zenflow_config()
        under_zenflow = run(config)
        del config["zero_optimization"]["zenflow"]
        torch.testing.assert_close(under_zenflow, run(config), **EXACT)

    ranks(2).run(check)
