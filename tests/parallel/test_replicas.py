"""`mics_shard_size`: all state within groups of ranks, and one average across them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import (
    TRANSPORTS,
    Net,
    adamw,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    gpu_collectives,
    plain_loss,
    seeded,
    train_engine,
    train_reference,
)
from zerocore.comm.collectives import Collectives
from zerocore.errors import ConfigError
from zerocore.utils import safe_get_full_grad

OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def replicas(stage, size=2, gas=2, zero=None, **top_level):
    return config_for(stage, gas, {"mics_shard_size": size, **(zero or {})}, **top_level)


def one_group_skips_a_block(model, rank, index):
    net, x = getattr(model, "module", model), batch(rank, index)
    blocks = net.blocks if rank < 2 else net.blocks[1:]
    return nn.Sequential(net.stem, *blocks, net.head)(x).square().mean()


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_training_equals_one_process(ranks, same_host, tmp_path):
    def check():
        options = {"same_host_transport": same_host}
        for config in (replicas(1, **options), replicas(3, zero=OFFLOAD, **options)):
            check_parity(Net, config, make_optimizer=adamw)
        disk = {key: {"device": "nvme", "nvme_path": str(tmp_path)} for key in OFFLOAD}
        check_parity(Net, replicas(3, zero=disk, **options), make_optimizer=adamw, steps=2)
        check_parity(Net, replicas(3, size=1, **options))
        check_parity(Net, replicas(3, **options), init=True)
        for stage in (2, 3):
            check_parity(Net, replicas(stage, **options), one_group_skips_a_block)

    ranks(4).run(check)


def test_gradients_cross_the_groups_once_for_each_update(ranks):
    def count():
        config = replicas(3, gas=3, same_host_transport=False)
        with gpu_collectives(), engine_for(seeded(Net), config, adamw) as engine:
            buckets, calls = engine.train_state.model.trained_buckets, []

            def noting(name):
                def call(self, *args):
                    calls.append((name, self.ranks))
                    return usual(self, *args)

                usual = getattr(Collectives, name)
                return mock.patch.object(Collectives, name, call)

            with noting("all_reduce"), noting("reduce_scatter"), noting("all_gather"):
                train_engine(engine, plain_loss, steps=2)
            assert all(2 * each.plan.optimizer_numel == each.plan.numel for each in buckets)
            return calls, len(buckets)

    calls, buckets = ranks(4).run(count)[0]
    assert set(calls) == {
        ("all_gather", (0, 1)),
        ("reduce_scatter", (0, 1)),
        ("all_reduce", (0, 2)),
    }
    assert calls.count(("all_reduce", (0, 2))) == 2 * buckets


def test_the_script_sees_and_edits_what_all_groups_have(ranks):
    def check():
        reference, model, rank = seeded(Net), seeded(Net), dist.get_rank()
        optimizer = adamw(reference.parameters())
        with engine_for(model, replicas(3, gradient_clipping=0), adamw) as engine:
            for index in range(4):
                (sum(plain_loss(reference, r, index) for r in range(4)) / 8).backward()
                engine.backward(plain_loss(engine, rank, index))
                expected = reference.head.weight.grad
                if index == 0:
                    torch.testing.assert_close(safe_get_full_grad(model.head.weight), expected)
                elif rank == 3 and index == 1:
                    torch.testing.assert_close(model.head.weight.grad.clone(), expected)
                if index == 3:
                    for each in (reference, model):
                        nn.utils.clip_grad_value_(each.parameters(), 0.05)
                engine.step()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            with zerocore.zero.GatheredParameters(model.head.bias, modifier_rank=0):
                if rank == 0:
                    model.head.bias.data.zero_()
            reference.head.bias.data.zero_()
            assert_same_weights(model, reference)

    ranks(4).run(check)


def test_a_checkpoint_moves_to_and_from_replicas(ranks, tmp_path):
    def check():
        reference = seeded(Net)
        train_reference(reference, plain_loss, adamw(reference.parameters()), steps=3, gas=2)
        for step, config in enumerate((replicas(3), config_for(2, 2), replicas(1))):
            with engine_for(model := seeded(Net), config, adamw) as engine:
                if step:
                    engine.load_checkpoint(tmp_path)
                train_engine(engine, plain_loss, steps=1, first_step=step)
                engine.save_checkpoint(tmp_path)
                if step == 2:
                    assert_same_weights(model, reference)

    ranks(4).run(check)
    sizes = [
        sum(f.stat().st_size for f in tag.rglob("*.safetensors")) for tag in tmp_path.glob("g*")
    ]
    assert max(sizes) < 1.3 * min(sizes)  # No group writes what another has.


def test_what_cannot_work_is_named(ranks):
    def check():
        with pytest.raises(ConfigError, match="is 3, which does not divide the 4"):
            engine_for(Net(), replicas(3, size=3)).__enter__()
        with pytest.raises(ConfigError, match=r"Adafactor needs all of .* mics_shard_size"):
            engine_for(Net(), replicas(3), torch.optim.Adafactor).__enter__()

    ranks(4).run(check)
