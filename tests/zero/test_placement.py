"""Rank-local parameters, a caller's process groups, and weights sharded within groups."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import (
    OFFLOADS,
    PLACEMENTS,
    STAGES,
    TRANSPORTS,
    Block,
    Net,
    adamw,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    mpu_of,
    plain_loss,
    seeded,
    sgd,
    subgroup,
    train_engine,
    train_reference,
)
from tests.ranks import logged
from tests.zero.odd_models import CASES
from zerocore.errors import ConfigError, UsageError
from zerocore.parallel.placement import find_marks
from zerocore.zero.store import MASTER


class WithExperts(nn.Module):
    """Expert n has n + 1 layers, so ranks differ in shapes and in their number of buckets."""

    def __init__(self, count):
        super().__init__()
        self.before, self.after = Block(), Net(depth=1)
        self.experts = nn.ModuleDict(
            {str(n): nn.Sequential(*(Block() for _ in range(n + 1))) for n in range(count)}
        )

    def forward(self, x, expert):
        return self.after(self.experts[str(expert)](self.before(x)))


def check_experts(config, groups, group_argument=lambda ranks: ranks):
    """Each group of ranks has one expert. One process that has them all is the reference."""
    expert_of = {rank: index for index, ranks in enumerate(groups) for rank in ranks}
    mine = expert_of[dist.get_rank()]

    def loss_of(model, rank, index):
        return model(batch(rank, index), expert_of[rank]).square().mean()

    reference = seeded(lambda: WithExperts(len(groups)))
    model = copy.deepcopy(reference)
    model.experts = nn.ModuleDict({str(mine): model.experts[str(mine)]})
    zerocore.mark_local(model.experts, group_argument(groups[mine]))
    expected = train_reference(reference, loss_of, sgd(reference.parameters()), 2, gas=2)
    with engine_for(model, config) as engine:
        torch.testing.assert_close(train_engine(engine, loss_of, 2), expected, rtol=1e-4, atol=1e-6)
        for name, value in full_weights(model).items():
            torch.testing.assert_close(value, reference.get_parameter(name))


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_local_experts_equal_one_process(ranks, stage, zero, same_host):
    config = config_for(stage, 2, zero, same_host_transport=same_host)
    ranks(3).run(check_experts, config, [[0], [1], [2]], lambda _: None)
    ranks(3).run(check_experts, config, [[0, 2], [1]])


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_experts_shared_within_process_groups(ranks, stage, same_host):
    def process_group(mine):
        return lambda: subgroup([[0, 1], [2, 3]])

    config = config_for(stage, 2, same_host_transport=same_host)
    ranks(4).run(check_experts, config, [[0, 1], [2, 3]], process_group)


class Routed(nn.Module):
    """Half of each rank's samples go to each of two experts, and come back."""

    def __init__(self):
        super().__init__()
        self.before, self.after = Block(), Net(depth=1)
        self.experts = nn.ModuleList(Block() for _ in range(2))
        self.pair = None  # The process group that has both experts, if this model has only one.

    def forward(self, x):
        x = self.before(x)
        if self.pair is None:
            halves = zip(self.experts, x.chunk(2), strict=True)
            return self.after(torch.cat([expert(half) for expert, half in halves]))
        return self.after(AllToAll.apply(self.experts[0](AllToAll.apply(x, self.pair)), self.pair))


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, received = group, torch.empty_like(x)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, ctx.group), None


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_experts_shared_by_groups_behind_an_all_to_all(ranks, stage, same_host):
    def check():
        reference, model, mine = seeded(Routed), seeded(Routed), dist.get_rank() % 2
        expected = train_reference(reference, plain_loss, sgd(reference.parameters()), 3)
        model.pair = subgroup([[0, 1], [2, 3]])
        del model.experts[1 - mine], reference.experts[1 - mine]
        zerocore.mark_local(model.experts, group=[mine, mine + 2])
        with engine_for(model, config_for(stage, same_host_transport=same_host)) as engine:
            actual = train_engine(engine, plain_loss, 3)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
            assert_same_weights(model, reference)

    ranks(4).run(check)


@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_local_gradients_count_once_and_their_overflow_skips_everywhere(ranks, stage, zero):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = nn.Parameter(torch.zeros(1))
            self.own = zerocore.mark_local(nn.Parameter(torch.zeros(1 + dist.get_rank())))

        def forward(self, slope):
            return 12 * self.shared[0] + slope * self.own[0]

    def check():
        rank = dist.get_rank()
        for is_scaled, norm in [(False, 13), (True, math.hypot(12, 1.5, 2))]:
            config = config_for(stage, zero=zero, scale_local_gradients=is_scaled)
            with engine_for(Pair(), config) as engine, logged() as warnings:
                engine.backward(engine(3 + rank))
                engine.step()
                assert engine.get_global_grad_norm().item() == pytest.approx(norm)
                engine.backward(engine(math.inf if rank else 1))
                engine.step()
                assert not engine.was_step_applied()
                assert rank or "own (from rank 1)" in warnings[0]

    ranks(2).run(check)


def test_marking_needs_no_process_group_and_survives_a_copy():
    model = nn.Sequential(zerocore.mark_local(nn.Linear(1, 1), [0, 1]), nn.Linear(1, 1))
    twin = copy.deepcopy(model)
    assert set(find_marks(twin)) == {id(twin[0].weight), id(twin[0].bias)}


def test_marking_under_init(ranks):
    def check():
        rank = dist.get_rank()
        with zerocore.zero.Init():
            model = nn.Sequential(Net(), zerocore.mark_local(nn.Linear(3, 1 + rank)))
            with zerocore.zero.Init(enabled=False):
                model.append(zerocore.mark_local(nn.Sequential(nn.Linear(1 + rank, 8), Net())))
        with pytest.raises(UsageError, match="too late"):
            zerocore.mark_local(model[0])
        with engine_for(model, config_for(3)) as engine:
            train_engine(engine, plain_loss, 1)
            assert engine.was_step_applied() and model[1].weight.shape == (1 + rank, 3)
        with pytest.raises(UsageError, match="the group that it is in"):
            zerocore.initialize(model=zerocore.mark_local(Net(), [1 - rank]), config=config_for(0))

    ranks(2).run(check)


class AllReduce(torch.autograd.Function):
    """Megatron's pair: a sum in forward or in backward, and the identity in the other."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group = None if in_forward else group
        return AllReduce.sum(x, group if in_forward else None)

    @staticmethod
    def backward(ctx, gradient):
        return AllReduce.sum(gradient, ctx.group), None, None

    @staticmethod
    def sum(x, group):
        x = x.clone()
        if group is not None:
            dist.all_reduce(x, group=group)
        return x


class SplitMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.group = None
        self.norm = nn.LayerNorm(8)
        self.up, self.down = nn.Parameter(torch.randn(12, 8)), nn.Parameter(torch.randn(12, 8))

    def forward(self, x):
        hidden = torch.tanh(AllReduce.apply(self.norm(x), self.group, False) @ self.up.T)
        return AllReduce.apply(hidden @ self.down, self.group, True)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_tensor_parallel_with_an_mpu(ranks, stage, same_host):
    def check():
        data_rank, part = divmod(dist.get_rank(), 2)
        mpu = mpu_of(data=[[0, 2], [1, 3]], model=[[0, 1], [2, 3]])

        def loss_of(model, rank, index):
            return plain_loss(model, rank // 2, index)

        reference, model = seeded(SplitMlp), seeded(SplitMlp)
        expected = train_reference(reference, loss_of, sgd(reference.parameters()), 3)
        model.group = mpu.get_model_parallel_group()
        for parameter in (model.up, model.down):
            parameter.data = parameter.data.chunk(2)[part].clone()
            parameter.tensor_model_parallel = True
        with engine_for(model, config_for(stage, same_host_transport=same_host), mpu=mpu) as engine:
            assert (engine.train_batch_size(), engine.deepspeed_io(range(16)).rank) == (
                8,
                data_rank,
            )
            torch.testing.assert_close(
                train_engine(engine, loss_of, 3), expected, rtol=1e-4, atol=0
            )
            weights = full_weights(model)
            torch.testing.assert_close(weights["up"], reference.up.chunk(2)[part])
            torch.testing.assert_close(weights["norm.weight"], reference.norm.weight)

    ranks(4).run(check)


PAIRS, ACROSS, ALL = [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1, 2, 3]]
SEQUENCE_MPUS = {
    "ulysses": {"sequence": PAIRS, "model": PAIRS, "sequence_data": ALL},
    "megatron": {"sequence": PAIRS, "model": [[0], [1], [2], [3]], "sequence_data": ALL}
    | {"data": ACROSS},
}


@pytest.mark.parametrize("kind", SEQUENCE_MPUS)
@pytest.mark.parametrize("stage", STAGES)
def test_sequence_parallel_ranks_sum_their_gradients_and_average_the_batch(ranks, stage, kind):
    def loss_of_half(model, rank, index):
        tokens = batch(rank // 2, index).chunk(2)[rank % 2]
        return model(tokens).square().mean() / 2

    def check():
        reference, model = seeded(Net), seeded(Net)
        whole = lambda model, rank, index: plain_loss(model, rank // 2, index)  # noqa: E731
        _, norms = train_reference(reference, whole, sgd(reference.parameters()), 2, gas=2)
        config = config_for(stage, 2, same_host_transport=kind == "ulysses")
        with engine_for(model, config, mpu=mpu_of(**SEQUENCE_MPUS[kind])) as engine:
            torch.testing.assert_close(train_engine(engine, loss_of_half, 2)[1], norms)
            assert_same_weights(model, reference)
            loader = engine.deepspeed_io(range(16))
            assert (loader.rank, loader.world_size) == (dist.get_rank() // 2, 2)
            sizes = engine.train_batch_size(), engine.seq_dp_world_size, engine.mp_world_size
            assert (*sizes, engine.sequence_parallel_size) == (16, 4, 1, 2)

    ranks(4).run(check)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"model": PAIRS}, "no get_data_parallel_group"),
        ({"data": ACROSS, "sequence_data": ALL}, "needs get_sequence_parallel_group"),
        ({"data": ALL, "model": PAIRS}, "in both the data-parallel and the model-parallel group"),
    ],
)
def test_an_mpu_that_cannot_be_read_is_refused(ranks, groups, message):
    def check():
        with pytest.raises(ConfigError, match=message):
            zerocore.initialize(model=Net(), config=config_for(1), mpu=mpu_of(**groups))

    ranks(4).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("offload", [{}, OFFLOADS[3][1]])
def test_hpz_shards_weights_within_groups(ranks, offload, same_host):
    def check():
        zero = {"zero_hpz_partition_size": 2} | offload
        config = config_for(3, 2, zero, same_host_transport=same_host)
        make_model, loss_of = CASES["ExpertPerRank"]
        check_parity(make_model, config, loss_of, adamw, steps=2)
        with engine_for(seeded(lambda: nn.Linear(8, 8, bias=False)), config) as engine:
            return (
                engine.module.weight.ds_tensor.tolist(),
                engine.train_state.model.trained_buckets[0].store.shard(MASTER).numel(),
            )

    shards, owned = zip(*ranks(4).run(check), strict=True)
    assert shards[0] == shards[2] != shards[1] == shards[3] and len(shards[0]) == 32
    assert owned == (16,) * 4


def test_hpz_must_divide_the_ranks(ranks):
    def check():
        with pytest.raises(ConfigError, match="does not divide the 3"):
            zerocore.initialize(
                model=Net(), config=config_for(3, zero={"zero_hpz_partition_size": 2})
            )

    ranks(3).run(check)
