"""Stage 3 with code that takes a weight's memory itself, as compiled extensions do."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint

from tests.parity import (
    TRANSPORTS,
    Net,
    assert_nothing_gathered,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
)
from zerocore.zero import GatheredParameters
from zerocore.zero.bucket import Bucket

# How a weight gets onto the context, and how backward finds it there.
WAYS = {
    "parameter": (lambda layer: layer.weight, lambda kept: kept),
    "module": (lambda layer: layer, lambda kept: kept.weight),
    "view": (lambda layer: (None, layer.weight.data.t()), lambda kept: kept[1].t()),
    "trainable view": (lambda layer: layer.weight.t(), lambda kept: kept.t()),
}


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x)
        ctx.kept, ctx.way = WAYS[layer.way][0](layer), layer.way
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        with torch._C.DisableTorchFunctionSubclass():
            input_gradient = gradient @ WAYS[ctx.way][1](ctx.kept)
        return input_gradient, gradient.T @ ctx.saved_tensors[0], None


class Extension(nn.Linear):
    def __init__(self, way):
        super().__init__(8, 8, bias=False)
        self.way = way

    def forward(self, x):
        return Product.apply(x, self.weight, self).tanh()


class Extensions(Net):
    def __init__(self, way, reentrant=None):
        super().__init__(depth=0)
        self.blocks.extend(Extension(way) for _ in range(5))
        self.blocks[1:4].requires_grad_(False)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return super().forward(x)
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("way", WAYS)
def test_a_weight_on_the_context_is_real_in_backward(ranks, way):
    def check():
        was_watched = "__init__" in vars(BackwardCFunction)  # Another test may have left an engine.
        for same_host, reentrant in [(True, None), (False, None), (False, True), (True, False)]:
            config = config_for(3, same_host_transport=same_host)
            check_parity(partial(Extensions, way, reentrant), config, steps=2)
        assert ("__init__" in vars(BackwardCFunction)) == was_watched

    ranks(2).run(check)


@pytest.mark.parametrize("way", ["view", "trainable view"])
def test_reading_data_or_keeping_a_view_on_the_context_keeps_no_block(ranks, way):
    def check():
        outputs, launch = [], Bucket._launch_all_gather

        def note(bucket):
            handle = launch(bucket)
            outputs.append(weakref.ref(handle.output.untyped_storage()))
            return handle

        config = config_for(3, same_host_transport=False)
        noting = mock.patch.object(Bucket, "_launch_all_gather", note)
        with engine_for(Extensions(way), config) as engine, noting:
            loss = plain_loss(engine, 0, 0)
            assert_nothing_gathered(engine)
            assert len(outputs) == 7 and not any(each() for each in outputs[:-1])
            engine.backward(loss)
            assert len(outputs) == 13 and not any(each() for each in outputs[:-1])

    ranks(2).run(check)


class EditsThroughData(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].register_forward_pre_hook(self.edit)
        self.blocks[1].register_forward_pre_hook(self.edit_in_inference_mode)

    def edit(self, block, _):
        block.up.weight.data[1:].t().clamp_(-0.2, 0.2)

    def edit_in_inference_mode(self, block, _):
        with torch.inference_mode():
            block.up.weight.data.clamp_(-0.2, 0.2)

    def forward(self, x):
        views = []
        with self.blocks[2].register_forward_pre_hook(
            lambda b, _: views.append(b.up.weight.data[1:])
        ):
            self.blocks[2](x)
        views.pop().clamp_(-0.2, 0.2)  # After the block has returned.
        return super().forward(x)


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_a_write_through_a_view_of_data_survives(ranks, same_host):
    ranks(2).run(check_parity, EditsThroughData, config_for(3, 2, same_host_transport=same_host))


class Shifting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight.data
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.add_(1)
        return gradient, None


def broadcast(x, weight):
    if dist.get_rank() == 0:
        weight.data.fill_(1)
    dist.broadcast(weight.data, 0)
    return x


def set_twice(x, weight):
    for _ in range(2):
        weight.data = weight.data + 0.5
        x = x * weight.data[:8]
    return x


def through_numpy(x, weight):
    weight.data.numpy()[:] = 1
    return x


# Each takes a weight from 0 to 1, and none raises its version.
UNCOUNTED = {
    "a collective": broadcast,
    "setting it twice": set_twice,
    "NumPy": through_numpy,
    "data of data": lambda x, weight: x * weight.data.data.fill_(1)[0],
    "in backward": Shifting.apply,
}


class Editing(nn.Linear):
    def __init__(self, edit):
        super().__init__(8, 8)
        self.edit, self.edited = edit, nn.Parameter(torch.zeros(64), requires_grad=False)

    def forward(self, x):
        return self.edit(super().forward(x), self.edited)


@pytest.mark.parametrize("name", UNCOUNTED)
def test_an_edit_that_no_version_counts_survives(ranks, name):
    def check():
        for same_host in TRANSPORTS:
            model = nn.Sequential(Editing(UNCOUNTED[name]), nn.Linear(8, 8))
            with engine_for(model, config_for(3, same_host_transport=same_host)) as engine:
                engine.backward(plain_loss(engine, 0, 0))
                engine.step()
                with GatheredParameters(model[0].edited):
                    assert model[0].edited.tolist() == [1] * 64

    ranks(2).run(check)
