"""Small models, each built around one thing that sharding tends to get wrong.

`CASES` maps a name to (make_model, loss_of); see tests/parity.py.
"""

import dataclasses
import types

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.parity import Block, Net, batch

CASES = {}


def case(cls):
    """Register a module whose forward takes (x, rank, index) and returns a tensor."""

    def loss_of(model, rank, index):
        return model(batch(rank, index), rank, index).square().mean()

    CASES[cls.__name__] = (cls, loss_of)
    return cls


# Ranks take different paths


@case
class TowerOnOneRank(Net):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(Block(), Block())

    def forward(self, x, rank, index):
        return super().forward(self.tower(x) if rank == 0 else x)


@case
class ExpertPerRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(Block() for _ in range(4)) for _ in range(2))

    def forward(self, x, rank, index):
        for depth, experts in enumerate(self.layers):
            x = experts[(rank + index + depth) % 3](x)  # The last is never picked.
        return x


@case
class OppositeOrders(Net):
    def forward(self, x, rank, index):
        for block in self.blocks[:: -1 if rank else 1]:
            x = block(x)
        return x


@case
class HeadRepeated(Net):
    def forward(self, x, rank, index):
        for _ in range(1 + 2 * rank):
            x = self.blocks[0](x)
        return x


@case
class OnlyInFirstMicroBatch(Net):
    def forward(self, x, rank, index):
        return self.head(self.blocks[1](x) if index == 0 else x)


def decode_then_train(model, rank, index):
    x = batch(rank, index)
    with torch.inference_mode() if index % 2 else torch.no_grad():
        for _ in range(1 + 2 * rank):
            x = x + model(x).mean()
    return model(x.clone()).square().mean()


def one_forward_thrown_away(model, rank, index):
    kept = model(batch(rank, index))
    if rank != 1:
        model(batch(rank, index + 50))
    return kept.square().mean()


def through_submodules(model, rank, index):
    return model.head(model.blocks[rank].norm(batch(rank, index))).square().mean()


def gradient_penalty(model, rank, index):
    x = batch(rank, index).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean()


for loss_of in (decode_then_train, one_forward_thrown_away, through_submodules, gradient_penalty):
    CASES[loss_of.__name__] = (Net, loss_of)


# Recomputation


class Recomputed(Net):
    reentrant = True

    def forward(self, x, rank, index):
        x = self.stem(x)
        for block in [*self.blocks, self.blocks[0]][rank:]:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return checkpoint(self.finish, x, use_reentrant=self.reentrant)

    def finish(self, x):
        return F.linear(F.dropout(x), self.head.weight)


class FrozenWithAdapter(Recomputed):
    def __init__(self):
        super().__init__()
        self.blocks.requires_grad_(False)
        self.head.requires_grad_(False)
        for block in self.blocks:
            block.up = nn.Sequential(block.up, nn.Linear(13, 13))


for base in (Recomputed, FrozenWithAdapter):
    case(base)
    case(type(f"{base.__name__}NonReentrant", (base,), {"reentrant": False}))


@case
class RecomputedMethodReadsAWeight(Net):
    def forward(self, x, rank, index):
        return checkpoint(self.body, x.requires_grad_(), use_reentrant=True)

    def body(self, x):
        x = x * self.stem.bias
        for block in self.blocks:
            x = block(x)
        return x


# Weight lifetime


@case
class ParentReadsChild(Net):
    def forward(self, x, rank, index):
        x = F.linear(x, self.stem.weight.t()) * self.blocks[rank].norm.weight
        return (
            x @ torch.cat([block.up.weight for block in self.blocks]).T / self.head.weight.size(1)
        )


@dataclasses.dataclass
class Output:
    value: torch.Tensor


class OddReturns(Block):
    def forward(self, x, wrap):
        self.side_loss = self.up(x).square().mean()
        return wrap(value=super().forward(x)), self.up.weight[:4]


@case
class ResultsInOddPlaces(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(OddReturns() for _ in range(3))

    def forward(self, x, rank, index):
        for block, wrap in zip(self.blocks, (dict, Output, types.SimpleNamespace), strict=True):
            output, slice_of_weight = block(x, wrap)
            x = (output["value"] if wrap is dict else output.value) * (1 + slice_of_weight)
        return x + sum(block.side_loss for block in self.blocks)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@case
class CustomFunction(Net):
    def forward(self, x, rank, index):
        return super().forward(Product.apply(self.blocks[0](x), self.stem.weight))


@case
class SavedOnHost(Net):
    def forward(self, x, rank, index):
        with torch.autograd.graph.save_on_cpu():
            return super().forward(x)


@case
class EditsItselfInForward(Net):
    def forward(self, x, rank, index):
        self.head.weight.data = self.head.weight.data.clamp(-0.2, 0.2)
        self.blocks[0].up.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            self.stem.bias.clamp_(-0.1, 0.1)
        return super().forward(x)


# Identity and shard arithmetic


@case
class Tied(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks.append(self.blocks[1])
        self.table = nn.Embedding(3, 8)
        self.head.weight = self.table.weight

    def forward(self, x, rank, index):
        return super().forward(x + self.table(x[:, :3].argmax(1)))


@case
class TinyAndEmpty(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(0,), (), (1,), (16,), (0, 4), (2,), (32,), (0,)]
        self.parts = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x, rank, index):
        return sum((part * x[0, i]).sin().sum() for i, part in enumerate(self.parts))


@case
class OtherDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectral = nn.Linear(8, 5, dtype=torch.complex64)
        self.wide = nn.Linear(5, 5, dtype=torch.float64)
        self.order = nn.Parameter(torch.randperm(5), requires_grad=False)

    def forward(self, x, rank, index):
        mixed = self.spectral(x.cfloat()) * self.spectral.bias.conj()
        return self.wide(mixed.abs().double())[:, self.order].float()


@case
class Scripted(Net):
    def __init__(self):
        super().__init__()
        self.head = torch.jit.script(nn.Linear(8, 3))

    def forward(self, x, rank, index):
        return super().forward(x)


# torch.nn's own layers


def layer_case(name, make_layer, shape, call=lambda layer, x: layer(x)):
    def loss_of(model, rank, index):
        return call(model, batch(rank, index, *shape)).sub(0.3).square().mean()

    CASES[name] = (make_layer, loss_of)


def first(layer, x):
    return layer(x)[0]


def tokens(layer, x):
    return layer((x * 10).long() % 7)


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.PReLU(6), nn.Conv2d(6, 6, 1, groups=3)),
        *(nn.GroupNorm(2, 6), nn.ConvTranspose2d(6, 4, 2), nn.InstanceNorm2d(4, affine=True)),
    ).to(memory_format=torch.channels_last)


def parametrized():
    from torch.nn.utils import parametrizations, prune

    pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)
    normed = parametrizations.weight_norm(nn.Linear(8, 8))
    return nn.Sequential(normed, pruned, parametrizations.orthogonal(nn.Linear(8, 8)))


def transformer():
    return nn.Transformer(8, 2, 1, 1, 12, dropout=0.1, batch_first=True)


layer_case("convolutions", convolutions, (2, 3, 6, 6))
layer_case(
    "conv3d", lambda: nn.Conv3d(2, 3, 2).to(memory_format=torch.channels_last_3d), (1, 2, 3, 3, 3)
)
layer_case("lstm", lambda: nn.LSTM(8, 6, 2, bidirectional=True, proj_size=3), (3, 2, 8), first)
layer_case("gru", lambda: nn.GRU(8, 6), (3, 2, 8), first)
layer_case("cell", lambda: nn.Sequential(nn.RNNCell(8, 6), nn.RMSNorm(6)), (2, 8))
layer_case("transformer", transformer, (2, 3, 8), lambda layer, x: layer(x, x.flip(1)))
layer_case("bilinear", lambda: nn.Bilinear(8, 8, 3), (2, 8), lambda layer, x: layer(x, x))
layer_case("sparse_embedding", lambda: nn.Embedding(7, 5, 0, sparse=True), (2, 3), tokens)
layer_case("embedding_bag", lambda: nn.EmbeddingBag(7, 5), (2, 3), tokens)
layer_case("parametrized", parametrized, (2, 8))
layer_case(
    "adaptive_softmax",
    lambda: nn.AdaptiveLogSoftmaxWithLoss(8, 9, [3, 6], div_value=2),
    (2, 8),
    lambda layer, x: layer(x, (x[:, 0] * 10).long() % 9).output,
)
