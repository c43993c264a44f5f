"""Offload gives the same results, through real copies between distinct buffers."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import zerocore
from benchmarks.zenflow import counted_copies
from tests.parity import (
    OFFLOADS,
    TRANSPORTS,
    Net,
    adamw,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
    train_engine,
)
from zerocore.errors import UsageError, ZerocoreError
from zerocore.zero.grads.downloads import adding_thread
from zerocore.zero.store import GRAD, MASTER, PARAM


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize(("stage", "zero"), OFFLOADS)
@pytest.mark.parametrize("size", [1, 3])
def test_equals_pytorch(ranks, size, stage, zero, same_host):
    for optimizer, gas in [(sgd, 2), (adamw, 1)]:
        config = config_for(stage, gas, zero, same_host_transport=same_host)
        ranks(size).run(check_parity, Net, config, make_optimizer=optimizer)


def train(config, between_steps=lambda engine: None):
    model = seeded(Net)
    with engine_for(model, config, adamw) as engine:
        history = []
        for step in range(3):
            history.append(train_engine(engine, plain_loss, 1, first_step=step))
            between_steps(engine)
        return history, full_weights(model)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("stage", "zero"), OFFLOADS)
def test_same_result_as_without_offload(ranks, stage, zero, precision):
    def check():
        section = {
            precision: {"enabled": True} | ({"loss_scale": 64} if precision == "fp16" else {})
        }
        offloaded = train(config_for(stage, 2, zero, **section))
        torch.testing.assert_close(offloaded, train(config_for(stage, 2, **section)))

    ranks(2).run(check)


def test_older_spelling_moves_one_model_each_way(ranks):
    def check():
        config = config_for(2, zero={"cpu_offload": True})
        with engine_for(seeded(Net), config, adamw) as engine:
            with counted_copies() as copied:
                train_engine(engine, plain_loss, steps=2)
            stores = [bucket.store for bucket in engine.train_state.model.trained_buckets]
            shards = sum(store.shard(PARAM).nbytes for store in stores)
            assert copied == {"to_host": 2 * shards, "to_device": 2 * shards}
            assert all(s.shard(MASTER).data_ptr() != s.shard(PARAM).data_ptr() for s in stores)

    ranks(2).run(check)


def test_backward_neither_adds_nor_waits_for_the_host(ranks):
    def check():
        model, gate = seeded(Net), threading.Event()
        with engine_for(model, config_for(2, 2, {"cpu_offload": True}), adamw) as engine:
            held = adding_thread(os.getpid()).submit(gate.wait, 30)
            engine.backward(plain_loss(engine, dist.get_rank(), 0))
            engine.step()
            engine.backward(plain_loss(engine, dist.get_rank(), 1))
            shards = [bucket.store[GRAD] for bucket in engine.train_state.model.trained_buckets]
            before = [each.clone() for each in shards]
            assert len(shards) > 3 and not held.done()
            gate.set()
            engine.step()
            assert not any(map(torch.equal, before, shards))

    ranks(2).run(check)


def test_too_little_host_memory_is_said_at_the_start(ranks):
    def check():
        model = torch.nn.Module()
        model.huge = torch.nn.Parameter(torch.zeros(1).expand(2**40))
        config = config_for(2, zero={"offload_optimizer": {"device": "cpu"}})
        with pytest.raises(ZerocoreError, match=r"needs 16384.00 GiB .* 2 rank.* GiB are free"):
            zerocore.initialize(model=model, optimizer=adamw, config=config)
        config = config_for(2, 2, zero={"offload_optimizer": {"device": "cpu"}})
        with pytest.raises(ZerocoreError, match=r"needs 20480.00 GiB"):
            zerocore.initialize(model=model, optimizer=adamw, config=config)

    ranks(2).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (2, {}), (3, {}), OFFLOADS[1], OFFLOADS[3]])
def test_offload_states_and_reload(ranks, stage, zero, bf16, same_host):
    def offload_and_reload(engine):
        def addresses():
            return [bucket.store[PARAM].data_ptr() for bucket in engine.train_state.model.buckets]

        before, weights = addresses(), full_weights(engine.module)
        engine.optimizer.offload_states(include=["optim_states", "lp_grads"])
        assert addresses() == before
        with torch.no_grad():
            plain_loss(engine, 0, 0)
        # So that no address is reused.
        held = [bucket.store[PARAM] for bucket in engine.train_state.model.buckets]
        engine.offload_states()
        assert (addresses() == [kept.data_ptr() for kept in held]) == ("offload_param" in zero)
        torch.testing.assert_close(full_weights(engine.module), weights, rtol=0, atol=0)
        for call in (engine.step, lambda: plain_loss(engine, 0, 0)):
            with pytest.raises(UsageError, match="reload_states"):
                call()
        engine.reload_states()

    def check():
        config = config_for(stage, zero=zero, bf16={"enabled": bf16}, same_host_transport=same_host)
        torch.testing.assert_close(train(config, offload_and_reload), train(config), rtol=0, atol=0)

    ranks(2).run(check)
