"""A steady pass takes two rounds at any depth, and ranks that leave it keep PyTorch's answer."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zerocore
from benchmarks import first_of_many
from tests.parity import (
    OFFLOADS,
    STAGES,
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
    sgd,
    train_engine,
    train_reference,
)
from tests.ranks import FORK_SERVER
from zerocore.comm.communicators import get_communicators
from zerocore.comm.encoding import decode, encode
from zerocore.comm.recording import Entry, Recordings

WARM_UP = 4  # One pass without prefetching, two that are alike, and the first replay.


def gloo_config(stage, gas=1, zero=None):
    return config_for(stage, gas, zero, same_host_transport=False)


def rounds_of(work):
    channel = get_communicators().world.channel
    before = channel.rounds
    work()
    return channel.rounds - before


@pytest.mark.parametrize(("stage", "expected"), list(zip(STAGES, (4, 4, 6, 10), strict=True)))
def test_the_rounds_of_a_steady_step_do_not_grow_with_depth(ranks, stage, expected):
    def check(depth):
        with gpu_collectives(), engine_for(Net(depth), gloo_config(stage, 2)) as engine:
            train_engine(engine, plain_loss, WARM_UP)
            with torch.no_grad():  # Evaluation has a sequence of its own, and does not disturb.
                counts = [rounds_of(lambda: engine(batch(0, 0))) for _ in range(3)]
            return rounds_of(lambda: train_engine(engine, plain_loss, 1)), counts[-1]

    for depth in (1, 4):
        assert ranks(2).run(check, depth) == [(expected, 2 * (stage == 3))] * 2


class Paths(Net):
    """Takes its blocks in order, except in the batches for which it is told otherwise."""

    def __init__(self, exceptions):
        super().__init__(depth=4)
        self.blocks[2].up.requires_grad_(False)
        self.exceptions = exceptions

    def forward(self, rank, index):
        x = self.stem(batch(rank, index))
        usual = self.exceptions.get((None, index), range(3))
        for block in self.exceptions.get((rank, index), usual):
            x = self.blocks[block](x)
        return self.head(x).square().mean()


def loss_on_path(model, rank, index):
    return model(rank, index)


@pytest.mark.parametrize("number", range(16))
def test_ranks_that_leave_the_recorded_order_equal_pytorch(ranks, number):
    dice = random.Random(number)
    size, gas = dice.choice([2, 3]), dice.choice([1, 2])
    stage, zero = dice.choice([(stage, {}) for stage in (0, 1, 2, 2, 3, 3, 3, 3)] + OFFLOADS[1:4])
    exceptions = {
        (rank, index): dice.choices(range(4), k=dice.randint(0, 4))
        for index in dice.sample(range(WARM_UP * gas, 10 * gas), 2)
        for rank in dice.sample([None, *range(size)], dice.randint(1, 2))
    }

    def check():
        with gpu_collectives() if number % 2 else contextlib.nullcontext():
            optimizer = adamw if number % 3 else sgd
            config = gloo_config(stage, gas, zero)
            check_parity(lambda: Paths(exceptions), config, loss_on_path, optimizer, steps=11)

    ranks(size).run(check)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_waits_in_step_serves_a_whole_replay(ranks, stage):
    def check():
        reference, model = seeded(Net), seeded(Net)
        optimizer = adamw(reference.parameters())
        train_reference(reference, plain_loss, optimizer, WARM_UP)
        (plain_loss(reference, 1, 9) / 2).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()

        def last_step():
            if dist.get_rank() == 1:
                engine.backward(plain_loss(engine, 1, 9))
            engine.step()

        with engine_for(model, gloo_config(stage), adamw) as engine:
            train_engine(engine, plain_loss, WARM_UP)
            assert rounds_of(last_step) == 2 * stage
            assert_same_weights(model, reference)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_backward_that_fails_in_a_replay_leaves_nothing_behind(ranks, stage):
    """The failed pass has reduced the last blocks, which the next does not use."""

    def fail(*_):
        raise ZeroDivisionError

    def check():
        exceptions = {(None, WARM_UP): [0]}
        reference, model = (seeded(lambda: Paths(exceptions)) for _ in range(2))
        train_reference(reference, loss_on_path, adamw(reference.parameters()), WARM_UP + 1)
        with engine_for(model, gloo_config(stage), adamw) as engine:
            train_engine(engine, loss_on_path, WARM_UP)
            hook = model.blocks[0].down.register_full_backward_hook(fail)
            with hook, pytest.raises(ZeroDivisionError):
                engine.backward(engine(dist.get_rank(), 0))
            engine.zero_grad()
            train_engine(engine, loss_on_path, 1, first_step=WARM_UP)
            assert_same_weights(model, reference)

    ranks(2).run(check)


def test_a_sequence_that_spans_two_engines_ends_with_either(ranks):
    def check():
        first, *_ = zerocore.initialize(model=nn.Linear(8, 8), optimizer=sgd, config=gloo_config(2))
        with engine_for(Net(), gloo_config(2)) as second:
            for index in range(WARM_UP + 2):
                if index == WARM_UP:
                    first.destroy()
                second.backward(plain_loss(lambda x: second(first.module(x)), 0, index))
                for engine in (second, first)[: 1 + (index < WARM_UP)]:
                    engine.step()
                    assert engine.was_step_applied()

    ranks(2).run(check)


def test_experts_shared_by_groups_are_replayed_too(ranks):
    def check():
        model, mine = seeded(Net), dist.get_rank() % 2
        zerocore.mark_local(model.blocks[1], group=[mine, mine + 2])
        with engine_for(model, gloo_config(3)) as engine:
            train_engine(engine, plain_loss, WARM_UP)
            return rounds_of(lambda: train_engine(engine, plain_loss, 1))

    assert ranks(4).run(check) == [6] * 4


def test_sequences_that_keep_failing_are_tried_ever_more_rarely():
    recordings, entries, replays = Recordings(), [Entry("task", 2, 0, None)], []
    for index in range(100):
        if recordings.trusted("start"):
            replays.append(index)
            recordings.judge("start", did_fit=False)
        else:
            recordings.record("start", entries)
    assert replays == [2, 7, 16, 33, 66]


def test_a_trusted_sequence_outlives_one_odd_pass_but_not_two():
    recordings = Recordings()
    for _ in range(2):
        recordings.record("start", [Entry("task", 2, 0, None)])
    for did_fit in (True, True, True, True, False):
        recordings.judge("start", did_fit)
        assert recordings.trusted("start")
    recordings.judge("start", did_fit=False)
    assert not recordings.trusted("start")


_leaves = st.none() | st.booleans() | st.integers(-(2**20000), 2**20000) | st.text(max_size=5)
_keys = st.recursive(_leaves | st.floats(allow_nan=False), lambda inner: st.tuples(inner, inner))
_values = st.recursive(
    _keys,
    lambda inner: st.lists(inner) | st.sets(_keys) | st.dictionaries(_keys, inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(_values)
def test_a_message_arrives_as_it_was_sent(value):
    assert decode(encode(value)) == value


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_round_takes_log_ranks_hops(ranks, size):
    class Counting:
        def __init__(self, group):
            self.recv, self._send, self.sends = group.recv, group.send, 0

        def send(self, *arguments):
            self.sends += 1
            return self._send(*arguments)

    def check():
        communicators = get_communicators()
        communicators.choose_transport(communicators.world, same_host=False)
        with pytest.MonkeyPatch.context() as patch:
            channel = communicators.world.channel
            patch.setattr(channel, "_group", counting := Counting(channel._group))
            patch.setattr(channel, "_room", 0)  # As among many ranks.
            numbers = communicators.world.all_gather_number("test", dist.get_rank() / 2)
            hops = counting.sends
            return hops, numbers, communicators.world.all_gather_object("test", dist.get_rank())

    everyone = range(size)
    expected = (size - 1).bit_length(), [r / 2 for r in everyone], {r: r for r in everyone}
    assert ranks(size).run(check) == [expected] * size


def test_rank_0_of_a_thousand_takes_six_rounds_and_hides_all_but_the_ends():
    shape = first_of_many.NARROW._replace(width=64, shared_width=16, mlp_width=64, depth=5)
    with mock.patch.object(first_of_many, "CONTENDERS", ["zerocore"]):
        results = first_of_many.measure([1024], shape, 1, FORK_SERVER)
    # Forward has the blocks, the embedding and the head. Backward needs no embedding, and finds the
    # head and the last block kept. The persistent bucket adds one of each kind.
    counts = {"host rounds": 6, "all-gathers": 7 + 4 + 1, "reduce-scatters": 7 + 1}
    # No product precedes the first block, or follows its gradients.
    counts |= {"exposed all-gathers": 3, "exposed reduce-scatters": 3}
    assert results["zerocore", 1024][1] == counts
