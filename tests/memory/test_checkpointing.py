"""`zerocore.checkpointing`, for models that call it."""

from types import SimpleNamespace

import pytest
import torch

from tests.parity import STAGES, Block, Net, check_parity, config_for, seeded
from zerocore import checkpointing
from zerocore.errors import UsageError
from zerocore.recompute import functions, replay

KINDS = [checkpointing.checkpoint, checkpointing.non_reentrant_checkpoint]


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    monkeypatch.setattr(functions, "_settings", functions._Settings())
    yield
    checkpointing.get_cuda_rng_tracker().reset()


def call_plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


@pytest.mark.parametrize("kind", KINDS)
def test_results_that_outlive_the_call(kind):
    def gradients(call):
        layer, table = seeded(Block), torch.arange(8.0)

        def function(x):
            return layer(x) * table, (table, 2.5, layer.norm.weight, x)

        y = x = torch.ones(2, 8).cumsum(1).requires_grad_()
        for _ in range(2):
            y, (same, factor, weight, before) = call(function, y)
            assert not table.requires_grad and layer.norm.weight.is_leaf
            y = y * same * factor * weight + before
        y.sum().backward()
        return [each.grad for each in (x, *layer.parameters())]

    torch.testing.assert_close(gradients(kind), gradients(call_plainly))


@pytest.mark.parametrize("stage", STAGES)
def test_under_an_engine(ranks, stage):
    class Checkpointed(Net):
        def forward(self, x):
            x = self.stem(x)
            for block, kind in zip(self.blocks, [*KINDS, KINDS[0]], strict=True):
                x = kind(block, x) if hasattr(self, "is_under_test") else block(x)
            return self.head(x)

    def make_model():
        model = Checkpointed()
        if built:  # The first one is the reference.
            model.is_under_test = True
        built.append(model)
        return model

    built = []
    config = config_for(stage, activation_checkpointing={"enabled": True})
    ranks(2).run(check_parity, make_model, config)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("input_has_gradient", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_keywords_structures_and_both_random_streams(kind, input_has_gradient, on_host):
    def gradients(call):
        block = seeded(Block)
        checkpointing.model_parallel_cuda_manual_seed(5)

        def function(x, *, scales):
            with checkpointing.get_cuda_rng_tracker().fork():
                x = torch.dropout(block(x), 0.5, True)
            return {"y": torch.dropout(x, 0.5, True) * scales[0], "note": "text"}

        x = torch.randn(4, 8, requires_grad=input_has_gradient)
        for _ in range(2):
            result = call(function, x, scales=[x.cos()])
            assert result["note"] == "text"
            result["y"].sum().backward()
        return [x.grad, *(parameter.grad for parameter in block.parameters())]

    checkpointing.configure(None, checkpoint_in_cpu=on_host)
    torch.testing.assert_close(gradients(kind), gradients(call_plainly))


def test_checkpoint_is_reentrant_and_unwraps_a_lone_result():
    modes = []

    def function(x):
        modes.append(torch.is_grad_enabled())
        return (x.sin(),)

    checkpointing.checkpoint(function, torch.ones(2, requires_grad=True)).sum().backward()
    assert modes == [False, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("override", "copies"), [(None, 1), (False, 0)])
def test_arguments_override_the_config(kind, override, copies):
    config = {"activation_checkpointing": {"cpu_checkpointing": True}}
    assert not checkpointing.is_configured()
    checkpointing.configure(None, config, checkpoint_in_cpu=override)
    assert checkpointing.is_configured()
    result = kind(torch.sin, torch.ones(3, requires_grad=True))
    assert len(replay.host_storages) == copies
    result.sum().backward()


def test_model_parallel_ranks_share_one_stream_and_not_the_other():
    def draw(rank):
        checkpointing.configure(SimpleNamespace(get_model_parallel_rank=lambda: rank))
        checkpointing.model_parallel_cuda_manual_seed(3)
        with checkpointing.get_cuda_rng_tracker().fork():
            own = torch.rand(()).item()
        return torch.rand(()).item(), own

    (shared, own), (other_shared, other_own) = draw(0), draw(1)
    assert shared == other_shared and own != other_own
    with pytest.raises(UsageError, match="no random stream 'x'"):
        checkpointing.get_cuda_rng_tracker().fork("x").__enter__()
