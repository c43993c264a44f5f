"""Any model that PyTorch trains gives PyTorch's answer, whatever path each rank takes."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parity import (
    OFFLOADS,
    STAGES,
    Block,
    adamw,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    seeded,
    sgd,
)
from tests.zero.odd_models import CASES


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_odd_model(ranks, name, size):
    def check():
        make_model, loss_of = CASES[name]
        # Over the two sizes, each stage meets both transports and both optimizers.
        for stage, same_host in [
            *((stage, (stage + size) % 2 == 0) for stage in STAGES[:3]),
            (3, True),
            (3, False),
        ]:
            optimizer = sgd if (size == 2) != (stage == 3 and same_host) else adamw
            config = config_for(stage, 2, same_host_transport=same_host)
            check_parity(make_model, config, loss_of, optimizer, steps=2)

    ranks(size).run(check)


@pytest.mark.parametrize("name", CASES)
def test_odd_model_under_init_with_offload(ranks, name):
    def check():
        make_model, loss_of = CASES[name]
        check_parity(make_model, config_for(3, zero=OFFLOADS[3][1]), loss_of, steps=2, init=True)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["Recomputed", "ExpertPerRank", "gradient_penalty"])
def test_odd_model_with_loss_backward(ranks, name, stage):
    def check():
        make_model, loss_of = CASES[name]
        config = config_for(stage, 2, same_host_transport=False)
        check_parity(make_model, config, loss_of, backward=lambda _, loss: loss.backward())

    ranks(2).run(check)


class RandomModel(nn.Module):
    """Blocks with random sharing and freezing, along a random path for each rank and batch."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        dice = random.Random(seed)
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(dice.randint(1, 5)))
        for _ in range(dice.randint(0, 3)):
            giver, taker = dice.choice(self.blocks), dice.choice(self.blocks)
            layer = dice.choice(["up", "down", "norm"])
            if dice.random() < 0.5:
                setattr(taker, layer, getattr(giver, layer))
            else:
                getattr(taker, layer).weight = getattr(giver, layer).weight
        frozen_share = dice.choice([0, 0.3, 0.9])
        for parameter in self.blocks.parameters():
            parameter.requires_grad_(dice.random() >= frozen_share)

    def forward(self, rank, index):
        dice = random.Random(f"{self.seed} {rank} {index}")
        x = self.stem(batch(rank, index))
        for block in dice.choices(self.blocks, k=dice.randint(0, 6)):
            way = dice.choice(["call", "call", "reentrant", "non-reentrant", "no_grad", "weight"])
            if way == "no_grad":
                with torch.no_grad():
                    scale = block(x).mean().cos()
                x = x * scale
            elif way == "weight":
                x = x * block.norm.weight + block.up.weight[0]
            else:
                x = (
                    block(x)
                    if way == "call"
                    else checkpoint(block, x, use_reentrant=way == "reentrant")
                )
        return x.square().mean()


@pytest.mark.parametrize("seed", range(40))
def test_random_model(ranks, seed):
    dice = random.Random(seed)
    stage, zero = dice.choice([(stage, {}) for stage in (0, 1, 2, 3, 3, 3, 3)] + OFFLOADS)
    zero = zero | {
        "reduce_bucket_size": dice.choice([1, 150, 10**6]),
        "stage3_param_persistence_threshold": dice.choice([0, 0, 10]),
    }
    config = config_for(stage, dice.randint(1, 3), zero, same_host_transport=dice.random() < 0.4)
    ranks(dice.choice([2, 3])).run(
        check_parity,
        lambda: RandomModel(seed),
        config,
        lambda model, rank, index: model(rank, index),
        dice.choice([sgd, adamw]),
    )


class LargeLayers(nn.Module):
    """Gradients long enough to be packed on arrival: one twice, one only on some ranks."""

    def __init__(self):
        super().__init__()
        self.block = nn.ModuleList([nn.ModuleList(nn.Linear(8, 2**13) for _ in range(3))])

    def forward(self, rank, index):
        twice, sometimes, _ = self.block[0]
        x = batch(rank, index).requires_grad_()
        outputs = [checkpoint(twice, x * n, use_reentrant=True) for n in (1, 2)]
        return sum([*outputs, *[sometimes(x)] * (rank == index % 2)]).square().mean()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("stage", STAGES)
def test_large_layers(ranks, stage, size):
    for gas in (1, 2):
        zero = {"reduce_bucket_size": 10**6}
        config = config_for(stage, gas, zero, same_host_transport=(gas + size + stage) % 2 == 0)
        ranks(size).run(check_parity, LargeLayers, config, lambda model, *where: model(*where))


def test_gradients_of_a_failed_backward_stay_as_in_pytorch(ranks):
    """The failed one was to be reduced, and has staged some. The next is only to be held."""

    def fail(gradient):
        raise ZeroDivisionError

    def run(model, backward, rank, hold):
        early, late, _ = model.block[0]
        hidden = early(batch(rank, 0))[:, :8]
        hidden.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            backward(late(hidden).square().mean() + model.block[0][2](hidden).mean())
        with hold():
            backward(early(batch(rank, 1)).square().mean())

    def check():
        reference, model = seeded(LargeLayers), seeded(LargeLayers)
        for rank in range(2):
            run(reference, lambda loss: (loss / 2).backward(), rank, contextlib.nullcontext)
        sgd(reference.parameters()).step()
        config = config_for(1, 1, {"reduce_bucket_size": 10**6}, gradient_clipping=0)
        with engine_for(model, config) as engine:
            run(model, engine.backward, engine.global_rank, engine.no_sync)
            engine.step()
            assert_same_weights(model, reference)

    ranks(2).run(check)
