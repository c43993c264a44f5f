"""Registered buffers: equal at the start, and after each update, as under DDP."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import zerocore
from tests.parity import (
    OFFLOADS,
    Net,
    assert_same_weights,
    batch,
    config_for,
    engine_for,
    mpu_of,
    plain_loss,
    seed,
    sgd,
    train_engine,
)
from zerocore.comm.collectives import Collectives


class Features(nn.Module):
    """Random constants, in the layouts that models use."""

    def __init__(self):
        super().__init__()
        self.register_buffer("turned", torch.randn(8, 8).t() / 3)
        self.register_buffer("shift", torch.randn(8), persistent=False)
        self.register_buffer("mask", torch.rand(8) > 0.2)

    def forward(self, x):
        return x @ self.turned * self.mask + self.shift


class Centre(nn.Module):
    """A running mean, in each of the ways that models update one."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.training and self.way == "assigned":
            self.mean = self.mean.lerp(x.detach().mean(0), 0.5)
        elif self.training:
            (self.mean.data if self.way == "data" else self.mean).lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


def with_statistics():
    centres = map(Centre, ("in place", "data", "assigned"))
    return nn.Sequential(Features(), nn.Linear(8, 8), nn.BatchNorm1d(8), *centres, Net(1))


def by_rank(make):
    seed(dist.get_rank())
    return make()


def buffers_of(model):
    return copy.deepcopy(dict(model.named_buffers()))


def first_ranks(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values[0]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "stage", "zero", "same_host"),
    [(2, 0, {}, False), (3, 1, {}, True), (2, *OFFLOADS[1], True), (3, *OFFLOADS[3], False)],
)
def test_training_and_evaluation_equal_ddps(ranks, size, stage, zero, same_host):
    def check():
        rank, reference = dist.get_rank(), DistributedDataParallel(by_rank(with_statistics))
        optimizer, model = sgd(reference.parameters()), by_rank(with_statistics)
        settings = config_for(stage, zero=zero, same_host_transport=same_host, gradient_clipping=0)
        with engine_for(model, settings) as engine:
            for index in range(4):
                expected, loss = (plain_loss(each, rank, index) for each in (reference, engine))
                torch.testing.assert_close(loss, expected)
                expected.backward()
                optimizer.step()
                optimizer.zero_grad()
                engine.backward(loss)
                engine.step()
            assert_same_weights(model, reference.module)
            with torch.no_grad():
                outputs = [each.eval()(batch(0, 9)) for each in (engine, reference)]
            torch.testing.assert_close(*outputs)
            assert_equal(buffers_of(model), first_ranks(buffers_of(model)))

    ranks(size).run(check)


def test_constant_buffers_cost_no_message_and_statistics_no_round(ranks):
    def cost_of_steps(make):
        model = by_rank(make)
        with engine_for(model, config_for(2, same_host_transport=False)) as engine:
            model.load_state_dict(model.state_dict())
            train_engine(engine, plain_loss, 3)
            channel = engine.train_state.mesh.order.channel
            before = channel.rounds
            spy = {"autospec": True, "side_effect": Collectives.broadcast}
            with mock.patch.object(Collectives, "broadcast", **spy) as broadcast:
                train_engine(engine, plain_loss, 2)
            return channel.rounds - before, broadcast.call_count

    def check():
        rounds, _ = cost_of_steps(Net)
        assert cost_of_steps(lambda: nn.Sequential(Features(), Net())) == (rounds, 0)
        assert cost_of_steps(with_statistics) == (rounds, 2 * 2)  # One for each dtype.

    ranks(2).run(check)


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        rank = dist.get_rank()
        self.register_buffer("uneven", torch.randn(1 + rank))
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("last", torch.zeros(8), persistent=False)
        self.register_buffer("sparse", torch.randn(3, 3).to_sparse())
        if rank == 1:
            self.register_buffer("extra", torch.randn(2))

    def forward(self, x):
        self.uneven += x.sum()
        self.growing = torch.cat([self.growing, x[0]])
        self.last.copy_(x[0])
        self.register_buffer("lazy", x[1].clone(), persistent=False)
        return x


def test_caches_and_marked_modules_stay_each_ranks_own(ranks):
    def make():
        layers = [nn.BatchNorm1d(8) for _ in range(3)]
        zerocore.mark_local(layers[0], only_buffers=True)
        zerocore.mark_local(layers[1].parameters())
        zerocore.mark_local(layers[2])
        return nn.ModuleList([Caches(), *layers, zerocore.mark_local(Features())])

    def loss_of(model, rank, index):
        return sum(layer(batch(rank, index)).tanh().square().mean() for layer in model.children())

    def check():
        model, alone, rank = by_rank(make), by_rank(make), dist.get_rank()
        with engine_for(model, config_for(3, same_host_transport=False)) as engine:
            for index in range(3):
                loss_of(alone, rank, index)
                engine.backward(loss_of(model, rank, index))
                engine.step()
            assert_equal(buffers_of(model), buffers_of(alone))
            weights = [zerocore.utils.safe_get_full_fp32_param(each.weight) for each in model[1:3]]
            assert torch.equal(weights[0], first_ranks(weights[0]))
            assert torch.equal(weights[1], first_ranks(weights[1])) == (rank == 0)

    ranks(3).run(check)


def test_a_change_on_one_rank_is_noticed(ranks):
    def check():
        model = by_rank(lambda: nn.Sequential(Features(), Net(1)))
        model.register_buffer("repeated", torch.randn(8).expand(4, 8))
        with torch.inference_mode():
            made_in_inference = torch.randn(3)
        expected = first_ranks(buffers_of(model) | {"late": made_in_inference})
        with engine_for(model, config_for(1)) as engine:
            train_engine(engine, plain_loss, 2)
            model.register_buffer("late", made_in_inference)
            if dist.get_rank() == 0:
                model[0].turned.mul_(2)
            elif dist.get_rank() == 2:
                model[0].mask.logical_not_()
            expected["0.turned"] *= 2
            train_engine(engine, plain_loss, 1)
            assert_equal(buffers_of(model), expected)

    ranks(3).run(check)


def test_an_edit_through_data_that_begins_late_is_noticed_at_once(ranks):
    def check():
        (model := Net()).register_buffer("codebook", torch.zeros(3))
        with engine_for(model, config_for(2)) as engine:
            train_engine(engine, plain_loss, 4)
            model.codebook.data.add_(1 + dist.get_rank())
            train_engine(engine, plain_loss, 1)
            assert model.codebook.tolist() == [1, 1, 1]

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 3])
def test_modules_added_later(ranks, stage):
    def check():
        model = nn.Sequential(nn.Linear(8, 8))
        with engine_for(model, config_for(stage)) as engine:
            train_engine(engine, plain_loss, 1)
            model.append(by_rank(lambda: nn.Sequential(Features(), nn.Linear(8, 8))))
            engine.optimizer.add_param_group({"params": model[1].parameters()})
            expected = first_ranks(buffers_of(model))
            engine(batch(0, 0))
            assert_equal(buffers_of(model), expected)

            model.append(by_rank(Features))  # It has no parameters, so nothing is rebuilt.
            expected = first_ranks(buffers_of(model))
            train_engine(engine, plain_loss, 1)
            assert_equal(buffers_of(model), expected)

    ranks(2).run(check)


def test_a_scripted_module(ranks):
    def check():
        model = nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.BatchNorm1d(8)))
        with engine_for(model, config_for(3)) as engine:
            train_engine(engine, plain_loss, 3)
        assert model[1].num_batches_tracked == 3
        assert_equal(buffers_of(model), first_ranks(buffers_of(model)))

    ranks(2).run(check)


def test_model_parallel_ranks_keep_their_own(ranks):
    def check():
        mpu = mpu_of(data=[[0, 2], [1, 3]], model=[[0, 1], [2, 3]])
        model = by_rank(with_statistics)
        seed(dist.get_rank() % 2)
        expected = buffers_of(with_statistics())
        with engine_for(model, config_for(2), mpu=mpu) as engine:
            assert_equal(buffers_of(model), expected)
            train_engine(engine, plain_loss, 1)
        own = buffers_of(model)
        assert_equal(own, first_ranks(own, mpu.get_data_parallel_group()))
        is_first_part = torch.equal(own["2.running_mean"], first_ranks(own["2.running_mean"]))
        assert is_first_part == (dist.get_rank() % 2 == 0)

    ranks(4).run(check)
