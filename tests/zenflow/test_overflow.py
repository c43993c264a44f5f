"""ZenFlow takes the overflow policy's verdict, wherever in a window the bad step falls."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

from tests.ranks import logged
from tests.zenflow.running import (
    EXACT,
    PRECISIONS,
    gradients_at,
    pair_for,
    share_of,
    whole_state,
    zenflow_config,
)

# With two steps of warm-up, windows of three and a selection every eight.
BAD_STEPS = {"warm-up": 1, "first selection": 2, "first": 5, "middle": 6, "last": 7, "later": 10}
STEPS = 11


def poisoned(gradients, poison, column):
    gradients["wide"][3, column] = poison
    return gradients


def bad_step(engine, step, poison, column):
    gradients = share_of(gradients_at(step))
    engine.backward(engine(poisoned(gradients, poison, column) if dist.get_rank() else gradients))
    engine.step()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp16-static", "bf16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_skipped_step_changes_nothing(ranks, stage, precision):
    def run(clipping, overlap):
        options = {"gradient_clipping": clipping, **PRECISIONS[precision]}
        if precision == "fp16":  # Room for the scale to halve at each skip.
            options["fp16"] = options["fp16"] | {"initial_scale_power": 13}
        config = zenflow_config(stage, zenflow={"overlap_step": overlap}, **options)
        with pair_for(config) as pair, logged() as warnings:
            engine = pair.engine
            for step in range(STEPS):
                if step in BAD_STEPS.values():
                    before = whole_state(engine)
                    for poison in (math.inf, math.nan):
                        bad_step(engine, step, poison, column=step)
                        assert not engine.was_step_applied()
                    torch.testing.assert_close(whole_state(engine), before, **EXACT)
                pair.step(gradients_at(step))  # The reference never hears of the bad one.
            pair.assert_same_masters()
            pair.flush()
            assert engine.skipped_steps == 2 * len(BAD_STEPS)
        assert dist.get_rank() or "wide (from rank 1)" in warnings[0]

    def check():
        for clipping in (0, 1):
            run(clipping, overlap=(clipping + stage) % 2 == 0)

    ranks(2).run(check)


@pytest.mark.parametrize(("stage", "overlap"), [(1, True), (2, True), (2, False), (3, True)])
def test_the_bf16_opt_out_applies_the_step_unclipped(ranks, stage, overlap):
    def run(bad, clipping, poison):
        options = {"gradient_clipping": clipping, **PRECISIONS["bf16-opt-out"]}
        config = zenflow_config(stage, zenflow={"overlap_step": overlap}, **options)
        with pair_for(config) as pair, logged():
            for step in range(bad):
                pair.step(gradients_at(step))
            pair.step_reference(poisoned(gradients_at(bad), poison, bad))
            bad_step(pair.engine, bad, poison, bad)
            assert pair.engine.was_step_applied() and pair.engine.skipped_steps == 0
            pair.step(gradients_at(bad + 1))
            pair.flush()
            assert pair.serial.weights()["wide"].isnan().sum() == 1

    def check():
        cases = itertools.cycle(itertools.product([1, 0], [math.inf, math.nan]))
        for bad, case in zip(
            BAD_STEPS.values(), itertools.islice(cases, stage, None), strict=False
        ):
            run(bad, *case)

    ranks(2).run(check)


def test_a_huge_finite_gradient_is_clipped_and_selected(ranks):
    def check():
        with pair_for(zenflow_config(zenflow={"full_warm_up_rounds": 0})) as pair:
            pair.step(poisoned(gradients_at(0), 2.0**85, column=22))
            assert pair.serial.matrices["wide"].selected[22]
            pair.assert_same_masters()
            pair.flush()

    ranks(2).run(check)
