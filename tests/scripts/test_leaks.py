"""An engine's state lives as long as its model, and no longer."""

import gc
import weakref

import pytest
import torch.distributed as dist

import zerocore
from tests.engine.changes import ZENFLOW, without_stem
from tests.parity import (
    OFFLOADS,
    STAGES,
    TRANSPORTS,
    Net,
    adamw,
    check_parity,
    config_for,
    plain_loss,
    seeded,
    train_engine,
)


def trained_engine(settings):
    model = seeded(Net)
    optimizer = without_stem(adamw)(model.parameters())
    engine, *_ = zerocore.initialize(model=model, optimizer=optimizer, config=settings)
    train_engine(engine, plain_loss, 4)  # So that its passes are replayed.
    engine.backward(plain_loss(engine, 0, 0))
    assert model.head.weight.grad.norm() > 0
    return engine


@pytest.mark.parametrize(("stage", "zero"), [*((s, {}) for s in STAGES), OFFLOADS[3], (2, ZENFLOW)])
@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_a_dropped_engine_is_freed(ranks, stage, zero, same_host):
    settings = config_for(stage, zero=zero, same_host_transport=same_host)

    def check():
        engine = trained_engine(settings)
        stores = (bucket.store for bucket in engine.train_state.model.buckets)
        state = [
            weakref.ref(t) for s in stores for b, t in s.allocated() if b.category != "weights"
        ]
        state += map(weakref.ref, engine.parameters())
        weights = [
            weakref.ref(bucket.store["param"]) for bucket in engine.train_state.model.buckets
        ]
        del engine, stores
        gc.collect()
        assert [each() for each in state] == [None] * len(state)
        # Peers may read a shard in shared memory until all are known to have dropped it.
        check_parity(Net, config_for(stage, same_host_transport=same_host))
        assert [each() for each in weights] == [None] * len(weights)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_outlives_its_engine_whenever_each_rank_collects(ranks, stage):
    def check():
        block = trained_engine(config_for(stage, same_host_transport=False)).module.blocks[0]
        if dist.get_rank():
            gc.collect()
        loss = plain_loss(block, 0, 0)
        loss.backward()
        return loss.item(), block.up.weight.grad.norm().item()

    first, second = ranks(2).run(check)
    assert first == second
