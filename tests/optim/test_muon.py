"""The config's Muon, against its definition."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

from tests import parity
from tests.checkpoint import runs
from tests.parity import config_for, engine_for, seeded
from zerocore.errors import ConfigError
from zerocore.optim import newton_schulz

PARAMS = {"muon_lr": 0.05, "adam_lr": 0.01, "weight_decay": 0.1, "eps": 1e-3, "betas": [0.8, 0.9]}
MATRICES = ["experts", "conv.weight", "block.up.weight", "block.down.weight"]


class Mixed(nn.Module):
    """Wide and tall matrices, a batch of them, a convolution, and two that are left to Adam."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(2, 8, 8) / 4)
        self.embed_in = nn.Linear(8, 8)
        self.conv = nn.Conv2d(2, 8, 2)
        self.block = parity.Block()
        self.lm_head = nn.Linear(8, 8)

    def forward(self, x):
        x = (self.embed_in(x.to(self.experts.dtype)) @ self.experts).tanh().sum(0)
        return self.lm_head(self.block(self.conv(x.view(-1, 2, 2, 2)).flatten(1)))


def loss_of(model, rank, index):
    # Enough rows for gradients of full rank, or the iteration would amplify rounding errors.
    return model(parity.batch(rank, index, 32, 8)).float().square().mean()


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm(dim=-1, keepdim=True) + 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values.unsqueeze(-2) @ right).float()


class Reference:
    def __init__(self, model):
        named = dict(model.named_parameters())
        self.momenta = {named.pop(name): 0 for name in MATRICES}
        self.adam = torch.optim.AdamW(named.values(), 0.01, (0.8, 0.9), 1e-3, 0.1)
        self.zero_grad = model.zero_grad

    @torch.no_grad()
    def step(self):
        self.adam.step()
        for weight, momentum in self.momenta.items():
            self.momenta[weight] = momentum = 0.95 * momentum + 0.05 * weight.grad
            direction = 0.05 * weight.grad + 0.95 * momentum
            matrix = by_singular_values(direction.flatten(1) if weight.ndim == 4 else direction)
            factor = math.sqrt(max(1, matrix.shape[-2] / matrix.shape[-1]))
            weight.mul_(1 - 0.05 * 0.1).sub_(0.05 * factor * matrix.view_as(weight))


def muon_config(stage, zero=None, params=PARAMS, **top_level):
    optimizer = {"type": "muon", "params": params}
    return config_for(stage, zero=zero, optimizer=optimizer, gradient_clipping=0.1, **top_level)


@pytest.mark.parametrize(
    ("size", "config", "tolerance"),
    [
        (3, muon_config(0), 1e-4),
        (2, muon_config(1, params=PARAMS | {"ns_method": "standard"}), 1e-4),
        (3, muon_config(2, runs.OFFLOAD, same_host_transport=False), 1e-4),
        (3, muon_config(3), 1e-4),
        (2, muon_config(2, **runs.FP16), 5e-3),
        (2, muon_config(3, runs.OFFLOAD, **runs.BF16), 3e-2),
    ],
)
def test_it_follows_the_definition(ranks, size, config, tolerance):
    def check():
        reference = seeded(Mixed)
        expected = parity.train_reference(reference, loss_of, Reference(reference), 3, 1, 0.1)
        assert min(expected[1]) > 0.1, "clipping must matter"
        with engine_for(seeded(Mixed), config, None) as engine:
            actual = parity.train_engine(engine, loss_of, 3)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
            parity.assert_same_weights(engine.module, reference, rtol=0, atol=tolerance)

    ranks(size).run(check)


@pytest.mark.parametrize(("method", "dtype"), [("gram", torch.half), ("standard", torch.bfloat16)])
def test_the_arithmetic_of_gpus(method, dtype):
    torch.manual_seed(0)
    matrix = torch.randn(96, 24) * torch.logspace(-9, -7, 24) * 1e3
    result = newton_schulz.orthogonalize(matrix.bfloat16(), method, dtype).float()
    expected = by_singular_values(matrix)
    assert (result - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("shape", [(385, 900), (400, 384), (2, 1000, 387)])
def test_large_matrices_whose_symmetric_products_are_mirrored(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape, dtype=torch.float64)
    result = newton_schulz.orthogonalize(matrix, "gram")
    torch.testing.assert_close(result, by_singular_values(matrix).double())


@pytest.mark.parametrize("stage", [0, 3])
def test_each_matrix_is_orthogonalised_once_and_the_work_is_balanced(ranks, stage):
    def work():
        real = newton_schulz.orthogonalize
        with (
            engine_for(parity.Net(depth=10), muon_config(stage), None) as engine,
            mock.patch.object(newton_schulz, "orthogonalize", wraps=real) as spy,
        ):
            parity.train_engine(engine, parity.plain_loss, 1)
            states = engine.optimizer.state.values()
            momentum = sum(s["momentum_buffer"].numel() for s in states if "momentum_buffer" in s)
        return [tuple(call.args[0].shape) for call in spy.call_args_list], momentum

    shapes, momenta = zip(*ranks(4).run(work), strict=True)
    expected = [tuple(p.shape) for p in parity.Net(depth=10).parameters() if p.ndim == 2]
    assert sorted(shape for share in shapes for shape in share) == sorted(expected)
    assert sum(momenta) == sum(map(math.prod, expected)) * (1 if stage else 4)
    costs = [sum(min(shape) ** 2 * max(shape) for shape in share) for share in shapes]
    assert max(costs) <= 1.15 * sum(costs) / 4


def test_groups_and_rates(ranks):
    def groups(params, split=False):
        model = Mixed()
        given = [{"params": model.block.parameters(), "lr": 0.5}, {"params": [model.experts]}]
        arguments = {"model_parameters": given} if split else {}
        with engine_for(model, muon_config(2, params=params), None, **arguments) as engine:
            return [(g["name"], g["use_muon"], g["lr"]) for g in engine.optimizer.param_groups]

    def check():
        assert groups({}) == [("muon-params", True, 0.02), ("adam-params", False, 3e-4)]
        assert [rate for *_, rate in groups({"lr": 0.1, "adam_lr": 0.2})] == [0.1, 0.2]
        assert groups({"lr": 0.1}, split=True) == [
            ("0-muon-params", True, 0.5),
            ("0-adam-params", False, 0.5),
            ("1-muon-params", True, 0.1),
        ]
        with pytest.raises(ConfigError, match="per_head_muon"):
            groups({"per_head_muon": True})

    ranks(1).run(check)


def test_an_overflow_leaves_the_state_and_checkpoints_reshard(ranks, tmp_path):
    def run(stage, load):
        with runs.started(muon_config(stage, **runs.FP16), make_optimizer=None) as engine:
            if load:
                engine.load_checkpoint(tmp_path)
            else:
                runs.train(engine, 2)
                before = {k: v for k, v in runs.state_of(engine).items() if isinstance(k, tuple)}
                engine.backward(engine(parity.batch(0, 0)).sum() * math.inf)
                engine.step()
                after = runs.state_of(engine)
                runs.assert_same({key: after[key] for key in before}, before)
                engine.save_checkpoint(tmp_path)
            return runs.state_of(engine), runs.train(engine, 2), runs.state_of(engine)

    unbroken = ranks(2).run(run, 2, load=False)[0]
    runs.assert_same(ranks(2).run(run, 2, load=True)[0], unbroken)
    runs.assert_same(ranks(3).run(run, 3, load=True)[0][0], unbroken[0])
