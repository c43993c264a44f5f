"""Handing the weights to an inference engine, and generating from them."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.parity import (
    PLACEMENTS,
    TRANSPORTS,
    Net,
    batch,
    config_for,
    engine_for,
    plain_loss,
    seeded,
)
from zerocore.errors import UsageError
from zerocore.utils import safe_get_full_fp32_param
from zerocore.zero.bucket import Bucket

APART = config_for(3, zero={"reduce_bucket_size": 10**6}, same_host_transport=False)


def step(engine, index=0):
    engine.backward(plain_loss(engine, dist.get_rank(), index))
    engine.step()


def masters(engine):
    return {name: safe_get_full_fp32_param(p) for name, p in engine.module.named_parameters()}


@contextlib.contextmanager
def all_gathers():
    """Weak references to their outputs' memory, and how many were alive after each."""
    outputs, alive, launch = [], [], Bucket._launch_all_gather

    def counting(bucket):
        handle = launch(bucket)
        outputs.append(weakref.ref(handle.output.untyped_storage()))
        alive.append(sum(each() is not None for each in outputs))
        return handle

    with mock.patch.object(Bucket, "_launch_all_gather", counting):
        yield alive


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_streamed_weights_are_copies_of_the_current_ones(ranks, stage, zero, same_host):
    def check():
        settings = config_for(stage, zero=zero, same_host_transport=same_host)
        with engine_for(seeded(Net), settings) as engine:
            step(engine)
            streamed = dict(engine.stream_weights())
            narrow = dict(engine.stream_weights(torch.bfloat16, to_rank=1))
            expected = masters(engine)
            next(engine.stream_weights())  # Left unfinished.
            step(engine, 1)
            torch.testing.assert_close(streamed, expected, rtol=0, atol=0)
            on_rank = {k: v.bfloat16() for k, v in expected.items() if dist.get_rank() == 1}
            torch.testing.assert_close(narrow, on_rank, rtol=0, atol=0)
            torch.testing.assert_close(dict(engine.stream_weights()), masters(engine))

    ranks(3).run(check)


def test_streaming_gathers_each_block_once_and_holds_two(ranks):
    def check():
        with engine_for(seeded(lambda: Net(6)), APART, None) as engine, all_gathers() as alive:
            for _, weight in engine.stream_weights():
                del weight
            assert len(alive) == len(engine.train_state.model.buckets) and max(alive) == 2
            with pytest.raises(UsageError, match="to_rank is 2"):
                engine.stream_weights(to_rank=2)

    ranks(2).run(check)


def test_a_loop_over_gathered_parameters_gathers_each_block_once(ranks):
    def read(engine):
        found = {}
        for name, parameter in engine.module.named_parameters():
            with zerocore.zero.GatheredParameters([parameter]):
                found[name] = parameter.detach().clone()
        return found

    def check():
        with engine_for(seeded(Net), APART) as engine:
            with all_gathers() as alive:
                read(engine)
            assert len(alive) == len(engine.train_state.model.buckets) and max(alive) == 1

            up, expected = engine.module.blocks[0].up, masters(engine)
            for edit in (lambda: step(engine), lambda: up.bias.ds_tensor.add_(1)):
                with zerocore.zero.GatheredParameters(up.weight):
                    pass
                edit()
                with zerocore.zero.GatheredParameters(up.bias):
                    found = up.bias.detach().clone()
                assert not torch.equal(found, expected["blocks.0.up.bias"])
                assert torch.equal(found, (expected := masters(engine))["blocks.0.up.bias"])

    ranks(2).run(check)


@pytest.mark.parametrize("make_optimizer", [None, torch.optim.Adam])
def test_generating_from_gathered_weights_sends_nothing(ranks, make_optimizer):
    def check():
        reference = seeded(Net)
        with engine_for(seeded(Net), APART, make_optimizer) as engine, torch.no_grad():
            channel = engine.train_state.model.order.channel
            with zerocore.zero.unwrap_model_for_generation(engine) as model:
                before = channel.rounds
                with all_gathers() as alive:
                    for index in range(2 + dist.get_rank()):
                        torch.testing.assert_close(
                            model(batch(0, index)), reference(batch(0, index))
                        )
                assert (alive, channel.rounds) == ([], before)
            torch.testing.assert_close(engine(batch(0, 0)), reference(batch(0, 0)))

    ranks(2).run(check)
