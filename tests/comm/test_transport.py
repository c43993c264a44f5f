"""The channel, the arena, and buffers that are still in flight."""

import contextlib
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parity import (
    PLACEMENTS,
    STAGES,
    TRANSPORTS,
    Net,
    adamw,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    gpu_collectives,
    plain_loss,
    seeded,
    train_engine,
)
from tests.zero.odd_models import CASES
from zerocore.comm import collectives as collectives_module
from zerocore.comm.communicators import get_communicators
from zerocore.comm.shared_memory import collectives as shared_memory
from zerocore.comm.shared_memory.arena import Arena
from zerocore.zero.store import PARAM


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_messages_of_any_length_arrive(ranks, same_host):
    def check():
        communicators = get_communicators()
        link = communicators.choose_transport(communicators.world, same_host)
        assert (link is not None) == same_host
        for length in (0, 200, *range(236, 242), *range(476, 482), 300_000):
            channel, rank = communicators.world.channel, dist.get_rank()
            values, numbers = channel.exchange(
                "test", str(rank) * length * (rank % 2 + 1), rank / 3
            )
            expected = [((each,), str(each) * length * (each % 2 + 1)) for each in range(3)]
            assert values == (expected if length else [((0, 1, 2), "")])
            assert numbers == [0, 1 / 3, 2 / 3]

    ranks(3).run(check)


def test_arena_blocks_never_overlap_and_are_reused(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)  # As in conda's Python.
    arena, dice, live = Arena(), random.Random(0), {}
    for serial in range(2000):
        block = arena.empty(dice.randint(1, 5000), torch.int32).fill_(serial)
        live[serial] = block[1:]  # A view keeps it.
        if len(live) > 8:
            gone = dice.choice(list(live))
            assert live.pop(gone).eq(gone).all()
        if serial % 100 == 0:
            arena.trim()
        assert arena.offset_of(block) < 16 * 20_000


def train(config):
    with engine_for(seeded(Net), config, adamw) as engine:
        return train_engine(engine, plain_loss, 3), full_weights(engine.module)


@pytest.mark.parametrize(
    ("size", "stage", "zero"),
    [*((3, *placement) for placement in PLACEMENTS), (4, 3, {"zero_hpz_partition_size": 2})],
)
def test_the_collectives_of_gpu_ranks_equal_pytorch(ranks, size, stage, zero):
    def check():
        make_model, loss_of = CASES["ExpertPerRank"]
        config = config_for(stage, 2, zero, same_host_transport=False)
        with gpu_collectives():
            check_parity(make_model, config, loss_of, adamw, steps=2)

    ranks(size).run(check)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("stage", STAGES[1:])
def test_cpu_ranks_get_the_same_bits_by_either_transport(ranks, stage, bf16):
    def check():
        options = {"bf16": {"enabled": bf16}}
        results = [
            train(config_for(stage, 2, same_host_transport=s, **options)) for s in TRANSPORTS
        ]
        torch.testing.assert_close(*results, rtol=0, atol=0)

    ranks(3).run(check)


class Packed(nn.Linear):
    """Frozen bytes in a 16-bit float, as QLoRA keeps its weights. Many of them spell NaN."""

    def __init__(self, dtype):
        super().__init__(8, 8)
        codes = torch.arange(-(2**15), 2**15, 3).short()
        self.packed = nn.Parameter(codes.view(dtype), requires_grad=False)

    def forward(self, x):
        self.seen = self.packed.view(torch.int16).clone()
        return super().forward(x)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gather_keeps_every_bit(ranks, dtype, same_host):
    def check():
        model, config = Packed(dtype), config_for(3, same_host_transport=same_host)
        expected = model.packed.view(torch.int16).clone()
        with engine_for(model, config) as engine:
            train_engine(engine, plain_loss, 1)
        assert torch.equal(model.seen.cpu(), expected)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_script_may_reuse_a_gradients_memory_after_backward(ranks, stage):
    def check():
        config = config_for(stage, 2, {"overlap_comm": True}, same_host_transport=False)
        model, kept = seeded(Net), []
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda each: kept.append(each.grad))

        def backward(engine, loss):
            engine.backward(loss)
            while kept:
                kept.pop().fill_(7)

        with engine_for(model, config, adamw) as engine:
            actual = train_engine(engine, plain_loss, 3, backward), full_weights(model)
        torch.testing.assert_close(actual, train(config), rtol=0, atol=0)

    ranks(2).run(check)


def late(collective):
    """Its output appears when it is waited for, and its input must last till then."""

    def start(*arguments, group, async_op):
        buffers = [each for each in arguments if torch.is_tensor(each)]
        copies = [buffer.clone() for buffer in buffers]
        collective(*copies, *arguments[len(buffers) :], group=group)
        source = buffers[-1].clone()

        class Work:
            def wait(self):
                same = buffers[-1].view(torch.uint8) == source.view(torch.uint8)
                assert same.all(), "the input changed while it was in flight"
                buffers[0].copy_(copies[0])

        return Work()

    return lambda *arguments, **options: (start if options.get("async_op") else collective)(
        *arguments, **options
    )


@pytest.mark.parametrize("collectives", [contextlib.nullcontext, gpu_collectives])
@pytest.mark.parametrize("stage", STAGES)
def test_a_backend_that_reads_its_input_late_gives_the_same_bits(ranks, stage, collectives):
    def check():
        with collectives(), pytest.MonkeyPatch.context() as patch:
            options = {"same_host_transport": False}
            expected = train(config_for(stage, 2, {"overlap_comm": False}, **options))
            for name in ("all_gather_single", "reduce_scatter_single"):
                patch.setattr(collectives_module, name, late(getattr(collectives_module, name)))
            for name in ("all_reduce", "all_to_all_single", "broadcast"):
                patch.setattr(dist, name, late(getattr(dist, name)))
            actual = train(config_for(stage, 2, {"overlap_comm": True}, **options))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_a_slow_reader_of_shared_memory_gets_the_same_bits(ranks, stage):
    def check():
        dice, view = random.Random(dist.get_rank()), shared_memory.view

        def slow_view(*arguments):
            time.sleep(0.004 if dice.random() < 0.1 else 0)
            return view(*arguments)

        expected = train(config_for(stage, 2))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shared_memory, "view", slow_view)
            torch.testing.assert_close(train(config_for(stage, 2)), expected, rtol=0, atol=0)

    ranks(3).run(check)


class Wide(nn.Module):
    """Large enough that shared memory maps its shards instead of copying them."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 50_000), nn.Linear(50_000, 8)

    def forward(self, x):
        self.up.weight.data.clamp_(-0.3, 0.3)
        return self.down(self.up(x).tanh()) / 100


def test_mapped_shards_follow_updates_and_keep_edits_private(ranks):
    def check():
        config = config_for(3, 2, {"reduce_bucket_size": 10**6})
        check_parity(Wide, config)
        with engine_for(Wide(), config) as engine:
            bucket = engine.train_state.model.buckets[1]
            if not bucket.group.is_one_sided:
                return engine.device.type != "cpu"
            unsharded, shard, start = bucket.gather(), bucket.store[PARAM], bucket.param_range.start
            assert bucket.group.all_gather(shard, reuse=True).wait() is unsharded  # It is mapped.
            before = unsharded.clone()
            dist.barrier()
            unsharded[start] += 1
            dist.barrier()
            return (unsharded != before).sum().item() == 1 and shard[0] == before[start]

    assert all(ranks(3).run(check))
