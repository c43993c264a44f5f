"""What scripts compute from stage 3 weights other than by calling their modules."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.parity import (
    OFFLOADS,
    TRANSPORTS,
    Block,
    Net,
    assert_nothing_gathered,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
    seeded,
    sgd,
    train_engine,
    train_reference,
)
from zerocore.errors import UsageError
from zerocore.zero import GatheredParameters
from zerocore.zero.fingerprint import digests, fingerprint

#: Ranks, keys of `zero_optimization`, and `same_host_transport`.
JOBS = [(2, {}, True), (3, {}, False), (2, OFFLOADS[3][1], False)]


def penalized_loss(model, rank, index):
    with GatheredParameters(model.stem.weight):  # Before its forward.
        loss = 0.1 * model.stem.weight.norm()
    loss = loss + plain_loss(model, rank, index)
    with GatheredParameters(model.parameters()):
        return loss + 0.01 * sum((p * p).sum() + p.abs().sum() for p in model.parameters())


def gathered_loss(model, rank, index):
    with GatheredParameters(model.blocks[1].parameters(), modifier_rank=0):
        return plain_loss(model, rank, index) + model.blocks[1].up.weight.square().mean()


@pytest.mark.parametrize("loss_of", [penalized_loss, gathered_loss])
@pytest.mark.parametrize(("size", "zero", "same_host"), JOBS)
def test_a_penalty_on_gathered_weights(ranks, size, zero, same_host, loss_of):
    settings = config_for(3, 2, zero, same_host_transport=same_host)
    ranks(size).run(check_parity, Net, settings, loss_of)


@pytest.mark.parametrize(("modifier_rank", "same_host"), [(None, True), (1, False)])
def test_updates_and_loads_inside_the_block(ranks, tmp_path, modifier_rank, same_host):
    def check():
        reference, model = seeded(Net), seeded(Net)
        factor = 1 if modifier_rank is None else 2
        reference.head.weight.data.mul_(factor)
        expected = train_reference(reference, plain_loss, sgd(reference.parameters()), 2)
        with engine_for(model, config_for(3, same_host_transport=same_host)) as engine:
            engine.save_checkpoint(tmp_path)
            train_engine(engine, plain_loss, 1)
            with GatheredParameters(model.parameters(), modifier_rank):
                engine.load_checkpoint(tmp_path)
                model.head.weight.data.mul_(factor)
                torch.testing.assert_close(train_engine(engine, plain_loss, 2), expected)
            assert_nothing_gathered(engine)
            assert_same_weights(model, reference)

    ranks(2).run(check)


@pytest.mark.parametrize("shape", [(), (3, 5), (64, 64), (509, 4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex64])
def test_fingerprints_tell_edits_apart(shape, dtype):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    first = tensor.clone()
    first.view(-1)[0] += 1
    moved = [tensor.flip(0), tensor.roll(1, 1), tensor.t()] if shape else []
    others = [first, -tensor, 2 * tensor, *moved]
    same, *rest = digests([fingerprint(each) for each in (tensor.clone(), tensor, *others)])
    assert same == rest[0] and len(set(rest)) == len(rest)


def head_loss(x, weight):
    return (x @ weight.t()).logsumexp(-1).mean()


class FusedLoss(torch.autograd.Function):
    """It finds its gradients in forward, as Liger's chunked losses do."""

    @staticmethod
    def forward(ctx, x, weight, transform):
        gradients, loss = transform(x, weight)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx, scale):
        return *(scale * each for each in ctx.saved_tensors), None


def loss_and_gradients(x, weight):
    return torch.func.grad_and_value(head_loss, argnums=(0, 1))(x, weight)


def compiled_loss_and_gradients(x, weight):
    total = torch.zeros_like(weight)  # Over the chunks, of which there is one here.
    compiled = torch.compile(loss_and_gradients, backend="aot_eager", fullgraph=True)
    (of_input, of_weight), loss = compiled(x, weight)
    return (of_input, total.add_(of_weight)), loss


def pulled_back(block, x):
    y, pull = torch.func.vjp(block, x)
    return pull(y)[0]


def by_weights(block, x):
    def loss_of(weights):
        return torch.func.functional_call(block, weights, x).square().mean()

    return torch.func.grad(loss_of)(dict(block.named_parameters()))["up.weight"]


def energy(block):
    return lambda x: block(x).square().sum()


TRANSFORMS = {
    "fused": lambda net, x: FusedLoss.apply(x, net.head.weight, loss_and_gradients),
    "compiled": lambda net, x: FusedLoss.apply(x, net.head.weight, compiled_loss_and_gradients),
    "grad": lambda net, x: torch.func.grad(energy(net.blocks[1]))(x),
    "vjp": lambda net, x: pulled_back(net.blocks[1], x),
    "jacrev": lambda net, x: torch.func.vmap(torch.func.jacrev(net.blocks[1]))(x),
    "hessian": lambda net, x: torch.func.hessian(energy(net.blocks[1]))(x[0]),
    "weights": lambda net, x: by_weights(net.blocks[1], x),
}


class Transforming(Net):
    def __init__(self, names):
        super().__init__(depth=2)
        self.names = names

    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        return torch.stack([TRANSFORMS[name](self, x).square().mean() for name in self.names])


@pytest.mark.parametrize(
    ("job", "names"),
    [(JOBS[0], ["compiled"]), *((job, sorted(TRANSFORMS.keys() - {"compiled"})) for job in JOBS)],
)
def test_function_transforms_inside_forward(ranks, job, names):
    def check():
        settings = config_for(3, zero=job[1], same_host_transport=job[2])
        check_parity(lambda: Transforming(names), settings)
        reference = seeded(lambda: Transforming(names))
        with engine_for(copy.deepcopy(reference), settings) as engine, torch.no_grad():
            torch.testing.assert_close(engine(batch(0, 0)), reference(batch(0, 0)))
            assert_nothing_gathered(engine)

    ranks(job[0]).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_function_transforms_around_the_model(ranks, same_host):
    def loss_of(model, rank, index):
        return torch.func.grad(energy(model))(batch(rank, index)).square().mean()

    def check():
        check_parity(Net, config_for(3, same_host_transport=same_host), loss_of)
        with engine_for(seeded(Net), config_for(3, same_host_transport=same_host)) as engine:
            with pytest.raises(UsageError, match=r"head.weight is sharded"):
                torch.func.grad(torch.sum)(engine.module.head.weight)
            with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="hooks"):
                loss_of(engine, 0, 0)  # As in PyTorch.

    ranks(2).run(check)


class Normalized(nn.Module):
    """Its layers are sharded by the time that they are changed."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))
        self.convolution = nn.Conv1d(4, 4, 3, padding=1)
        self.rest = nn.Sequential(Block(), Block())
        parametrizations.weight_norm(self.first)
        nn.utils.weight_norm(self.second)
        nn.utils.weight_norm(self.convolution, dim=2)
        nn.utils.remove_weight_norm(nn.utils.weight_norm(self.third))
        self.rest[0].up.weight = nn.Parameter(self.rest[0].up.weight)

    def forward(self, x):
        return self.rest(self.convolution(self.third(self.second(self.first(x)))))


@pytest.mark.parametrize(("size", "stage"), [(3, 3), (2, 1)])
def test_weight_norm_on_layers_that_init_has_sharded(ranks, size, stage):
    ranks(size).run(check_parity, Normalized, config_for(stage), init=True)
