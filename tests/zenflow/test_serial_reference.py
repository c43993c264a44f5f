"""The engine equals the serial reference, whatever the cut, the precision and the timing."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.parity import TRANSPORTS, Net, full_weights, plain_loss, seeded
from tests.zenflow.running import (
    EXACT,
    PLACEMENTS,
    PRECISIONS,
    SHAPES,
    Probe,
    gradients_at,
    pair_for,
    probe_engine,
    slow_down,
    train,
    zenflow_config,
)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("stage", "offload_param"), PLACEMENTS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_step_in_every_precision(ranks, size, stage, offload_param, overlap):
    def check():
        # Over the three sizes, each placement meets every precision and both values of each option.
        turn = size + stage + offload_param + overlap
        precision = PRECISIONS[["fp32", "bf16", "fp16"][turn % 3]]
        zenflow = {"overlap_step": overlap, "offload": size == stage}
        zenflow["compensate_interval"] = (size + stage) % 2 == 0
        options = {"same_host_transport": turn % 2 == 0, **precision}
        config = zenflow_config(stage, offload_param, 1 + (size == 4 - stage), zenflow, **options)
        with pair_for(config) as pair:
            for step in range(14):
                pair.step(gradients_at(step))
                pair.assert_same_weights()
            pair.assert_same_masters()
            pair.flush()
            assert pair.serial.window_lengths == [1, 1, 3, 3, 2, 3, 1]

    ranks(size).run(check)


@pytest.mark.parametrize(("size", "stage", "overlap"), [(1, 2, True), (2, 1, False), (3, 3, True)])
def test_a_real_model(ranks, size, stage, overlap):
    def check():
        model = seeded(Net)
        twin = copy.deepcopy(model)
        zenflow = {"overlap_step": overlap, "full_warm_up_rounds": 0}
        with pair_for(zenflow_config(stage, zenflow=zenflow, gradient_clipping=0.5), model) as pair:
            for step in range(12):
                twin.load_state_dict(pair.serial.weights())
                twin.zero_grad()
                (sum(plain_loss(twin, rank, step) for rank in range(size)) / size).backward()
                pair.step_reference({name: p.grad for name, p in twin.named_parameters()})
                pair.engine.backward(plain_loss(pair.engine, dist.get_rank(), step))
                pair.engine.step()
            pair.assert_same_masters()
            pair.flush()

    ranks(size).run(check)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_slow_worker_changes_no_bit(ranks, size):
    def run(config, seed):
        with pair_for(config) as pair:
            for step in range(14):
                if seed:
                    slow_down(pair.engine, 100 * seed + step)
                pair.step(gradients_at(step))
            pair.flush()
            return full_weights(pair.engine.module)

    def check():
        config = zenflow_config(stage=size, **PRECISIONS["bf16" if size == 2 else "fp32"])
        torch.testing.assert_close(run(config, seed=size), run(config, seed=0), **EXACT)

    ranks(size).run(check)


@pytest.mark.parametrize(
    ("contrast", "auto_ratio", "lengths"),
    [(1, 0.99, {2}), (4, 0.99, range(4, 9)), (4, 0.5, {1, 2}), (32, 0.99, {16})],
)
@pytest.mark.parametrize("size", [1, 2])
def test_auto_windows(ranks, size, contrast, auto_ratio, lengths):
    def gradients_of(step):
        gradients = gradients_at(step)
        gradients["tall"][:, 2] *= contrast
        return gradients

    def check():
        zenflow = {"update_interval": "auto", "auto_ratio": auto_ratio, "select_interval": 100}
        zenflow |= {"full_warm_up_rounds": 0, "overlap_step": size == 2}
        zenflow["compensate_interval"] = size == 1
        with pair_for(zenflow_config(zenflow=zenflow)) as pair:
            for step in range(18):
                pair.step(gradients_of(step))
                assert (
                    pair.engine.train_state.optimizer.position.window_length == pair.serial.length
                )
            assert max(pair.serial.window_lengths) in lengths
            pair.flush()

    ranks(size).run(check)


@pytest.mark.parametrize(("stage", "offload_param"), PLACEMENTS)
def test_unused_parameters(ranks, stage, offload_param):
    unused = {"tall": range(4, 9), "kernel": range(3), "bias": range(3, 12, 2), "gain": range(99)}

    def check():
        zenflow = {"compensate_interval": stage == 2}
        precision = PRECISIONS["bf16" if stage < 3 else "fp32"]
        with pair_for(zenflow_config(stage, offload_param, 1, zenflow, **precision)) as pair:
            start = full_weights(pair.engine.module)["gain"]
            for step in range(13):
                gradients = gradients_at(step).items()
                pair.step({name: g for name, g in gradients if step not in unused.get(name, ())})
                pair.assert_same_weights()
            pair.flush()
            assert full_weights(pair.engine.module)["gain"] == start

    ranks(2).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", [1, 3])
def test_rank_local_parameters(ranks, stage, same_host):
    def check():
        rank = dist.get_rank()
        group = [0, 1] if rank < 2 else [2]
        shapes = SHAPES | {"own": (3 + rank, 9), "paired": (7, 6 + len(group))}
        model = Probe(shapes)
        zerocore.mark_local(model.own)
        zerocore.mark_local(model.paired, group)
        options = {"scale_local_gradients": False, "gradient_clipping": 0}
        config = zenflow_config(stage, same_host_transport=same_host, **options)
        with pair_for(config, model) as pair:
            for step in range(13):
                gradients = gradients_at(step, shapes)
                gradients["own"] *= rank + 1
                pair.step_reference(gradients | {"paired": gradients["paired"] * len(group)})
                pair.engine.backward(pair.engine(gradients))
                pair.engine.step()
            pair.flush()

    ranks(3).run(check)


def test_warm_up_is_plain_adam(ranks):
    def run(config):
        with probe_engine(config) as engine:
            train(engine, range(4))
            return full_weights(engine.module)

    def check():
        for precision in ("fp32", "bf16"):
            config = zenflow_config(zenflow={"full_warm_up_rounds": 4}, **PRECISIONS[precision])
            under_zenflow = run(config)
            del config["zero_optimization"]["zenflow"]
            torch.testing.assert_close(under_zenflow, run(config), **EXACT)

    ranks(2).run(check)


def test_ties_go_to_the_lower_index_and_nan_is_last(ranks):
    nan, inf = float("nan"), float("inf")
    cases = [
        (0.5, [1, 2, 2, 0, 2, 2], [1, 2, 4]),
        (0.5, [nan, 0, nan, 0, inf, nan], [1, 3, 4]),
        (0.01, [0, 3, -3, 1], [1]),
        (0.29, [1] * 100, list(range(29))),
    ]

    def check():
        for (ratio, row, expected), stage in itertools.product(cases, [1, 3]):
            zenflow = {"topk_ratio": ratio, "full_warm_up_rounds": 0}
            config = zenflow_config(stage, zenflow=zenflow, **PRECISIONS["bf16-opt-out"])
            model = Probe({"matrix": (9, len(row)), "bias": (3,)})
            with probe_engine(config, model) as engine:
                before = full_weights(model)["matrix"]
                engine.backward(engine({"matrix": torch.tensor(row).expand(9, -1)}))
                engine.step()
                changed = (full_weights(model)["matrix"] != before).any(0)
                assert changed.nonzero()[:, 0].tolist() == expected

    ranks(2).run(check)
