"""Stage 3 keeps weights that are needed again at once, and never uses a stale one."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.parity import (
    OFFLOADS,
    Net,
    assert_nothing_gathered,
    batch,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
    seeded,
    sgd,
    train_engine,
)
from tests.zero.odd_models import CASES
from zerocore.comm.communicators import get_communicators
from zerocore.utils import safe_set_full_fp32_param
from zerocore.zero import GatheredParameters
from zerocore.zero.bucket import Bucket

EVERYTHING = {"stage3_max_reuse_distance": 10**9}


def config_with(gas=2, **zero):
    """A bucket for each unit."""
    return config_for(3, gas, {"reduce_bucket_size": 1000, **zero}, same_host_transport=False)


def name_of(bucket):
    return bucket.plan.infos[0].unit.removeprefix("blocks.")[0]


def held(engine):
    return [bucket for bucket in engine.train_state.model.buckets if bucket.unsharded_buffers()]


@contextlib.contextmanager
def all_gathers(engine):
    """Their units' initials, and the elements that are held as each is launched."""
    names, live, launch = [], [], Bucket._launch_all_gather

    def note(bucket):
        names.append(name_of(bucket))
        live.append(sum(each.plan.numel for each in [bucket, *held(engine)]))
        return launch(bucket)

    with mock.patch.object(Bucket, "_launch_all_gather", note):
        yield names, live


def steady_window(zero):
    """The all-gathers of each pass, the most elements held, and the rounds."""
    channel = get_communicators().world.channel
    with engine_for(Net(), config_with(**zero)) as engine:
        train_engine(engine, plain_loss, 3)
        before = channel.rounds
        with all_gathers(engine) as (names, live):
            for _ in range(2):
                loss = plain_loss(engine, 0, 0)
                assert_nothing_gathered(engine)
                names.append(" ")
                engine.backward(loss)
                names.append(" ")
                engine.step()
        assert not held(engine)
        return "".join(names).split(" ")[:-1], max(live), channel.rounds - before


def test_what_each_pass_gathers(ranks):
    def run(**zero):
        passes, live, rounds = ranks(2).run(steady_window, zero)[0]
        assert rounds == 2 * 4 + 2
        return passes, live

    off, most = run(stage3_max_reuse_distance=0)
    assert off == ["s012h", "h210"] * 2  # Backward needs no weight of the stem.
    assert run() == (["s012h", "10", "s12h", "10"], most)
    assert run(**EVERYTHING)[0] == ["s012h", "", "", ""]
    # Between two uses of block 1 lie those of block 2 and the head, twice, or of 0 and the stem.
    assert run(stage3_max_reuse_distance=800)[0] == ["s012h", "0", "s2h", "0"]
    passes, live = run(**EVERYTHING, stage3_max_live_parameters=most + 10)
    assert live <= most + 10 and "" not in passes and len("".join(passes)) < 13


def test_inference_keeps_only_what_a_config_asks_for(ranks):
    def check(zero):
        with engine_for(Net(), config_with(**zero), None) as engine, torch.no_grad():
            outputs = [engine(batch(0, 0)) for _ in range(2)]
            with all_gathers(engine) as (names, _):
                assert torch.equal(engine(batch(0, 0)), outputs[0])
            buckets = held(engine)
            engine.empty_partition_cache()
            assert not held(engine)
            engine(batch(0, 0))
        assert not any(bucket.unsharded_buffers() for bucket in buckets)
        return len(names), len(buckets)

    assert ranks(2).run(check, {}) == [(5, 0)] * 2
    assert ranks(2).run(check, EVERYTHING) == [(0, 5)] * 2


def test_nothing_waits_through_the_forward_of_another_engine(ranks):
    def check():
        with (
            engine_for(Net(), config_with()) as engine,
            engine_for(Net(), config_with(), None) as other,
        ):
            train_engine(engine, plain_loss, 1)
            plain_loss(engine, 0, 0)
            assert list(map(name_of, held(engine))) == ["2", "h"]
            plain_loss(other, 0, 0)
            assert not held(engine) and not held(other)

    ranks(2).run(check)


@pytest.mark.parametrize("offload", [{}, OFFLOADS[4][1]])
def test_no_write_leaves_a_stale_weight(ranks, tmp_path, offload):
    def check():
        model, is_last = seeded(Net), dist.get_rank() == 1
        weight, loans = model.blocks[1].down.weight, []

        def gathered():
            with GatheredParameters(weight, modifier_rank=1):
                weight.data.add_(2)

        def offloaded():
            engine.offload_states()
            assert not held(engine)
            engine.reload_states()
            is_last and weight.ds_tensor.add_(1)

        def rebuild():
            model.head = seeded(lambda: torch.nn.Linear(8, 3))
            engine.optimizer.add_param_group({"params": list(model.head.parameters())})

        def borrow():
            loans.append(weight.ds_tensor.data[1:])
            is_last and loans[0].add_(1)

        writes = [
            gathered,
            lambda: model.load_state_dict(seeded(Net).state_dict()),
            lambda: safe_set_full_fp32_param(weight, torch.ones(8, 13)),
            lambda: engine.load_checkpoint(tmp_path),
            lambda: is_last and weight.ds_tensor.data.add_(1),  # Only that rank knows.
            offloaded,
            rebuild,
            borrow,
            lambda: is_last and loans[0].data.add_(1),
        ]
        with engine_for(model, config_with(100, **EVERYTHING, **offload), sgd) as engine:
            engine.backward(plain_loss(engine, 0, 0))
            engine.save_checkpoint(tmp_path)
            safe_set_full_fp32_param(weight, torch.zeros(8, 13))
            for index, write in enumerate(writes):
                engine.backward(plain_loss(engine, 0, 0))
                before = plain_loss(engine, 0, 0)
                assert held(engine), index
                write()
                after, reference = plain_loss(engine, 0, 0), Net()
                with GatheredParameters(model.parameters()):
                    reference.load_state_dict(model.state_dict())
                assert before != after, index
                torch.testing.assert_close(after, plain_loss(reference, 0, 0), msg=str(index))

    ranks(2).run(check)


@pytest.mark.parametrize("name", ["ExpertPerRank", "EditsItselfInForward", "Tied", "Recomputed"])
def test_keeping_everything_equals_pytorch(ranks, name):
    make_model, loss_of = CASES[name]
    ranks(2).run(check_parity, make_model, config_with(**EVERYTHING), loss_of)


def test_ranks_that_keep_different_buckets_still_meet_in_the_models_collective(ranks):
    def check():
        with engine_for(Net(), config_with(100, **EVERYTHING)) as engine:
            engine.module.blocks[1].register_forward_hook(lambda *_: dist.barrier())
            for index in range(3):
                if (index, dist.get_rank()) == (2, 1):
                    engine.empty_partition_cache()
                with all_gathers(engine) as (names, _):
                    loss = plain_loss(engine, 0, 0)
                engine.backward(loss)
            return "".join(names)

    assert ranks(2).run(check) == ["s012h"] * 2
