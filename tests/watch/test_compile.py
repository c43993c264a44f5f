"""Compiled models, against eager PyTorch."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tests import parity
from tests.parity import Block, Net, batch, config_for, engine_for, plain_loss, seeded
from tests.zero.odd_models import CASES
from zerocore.errors import UnsupportedError
from zerocore.recompute import replay
from zerocore.zero import GatheredParameters
from zerocore.zero.bucket import Bucket


class Backend:
    """`aot_eager`, which counts the graphs that it compiles and their runs."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def by_engine(engine, backend):
    assert not engine.is_compiled
    engine.compile(backend, {"fullgraph": True})
    assert engine.is_compiled


def by_script(model, backend):
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)


def by_wrapping(model, backend):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)


def check(make_model, config, backend, before=None, after=None, loss_of=plain_loss):
    """Train for 6 micro-batches, compiled by `before` or `after` initialize."""
    reference, model = seeded(make_model), seeded(make_model)
    optimizer = parity.sgd(reference.parameters())
    expected = parity.train_reference(reference, loss_of, optimizer, 3, gas=2)
    if before:
        before(model, backend)
    with engine_for(model, config | {"gradient_accumulation_steps": 2}) as engine:
        if after:
            after(engine, backend)
        actual = parity.train_engine(engine, loss_of, 3)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
        parity.assert_nothing_gathered(engine)
        weights = list(parity.full_weights(model).values())
        torch.testing.assert_close(weights, list(reference.parameters()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("stage", "same_host"), [(0, True), (1, False), (2, True), (3, True), (3, False)]
)
def test_equal_blocks_share_a_graph_and_train_like_pytorch(ranks, stage, same_host):
    def run():
        backend = Backend()
        check(Net, config_for(stage, same_host_transport=same_host), backend, after=by_engine)
        assert (backend.graphs, backend.runs) == (1, 18)

    ranks(2).run(run)


@pytest.mark.parametrize(
    ("how", "when"), [(by_script, "before"), (by_script, "after"), (by_wrapping, "before")]
)
def test_a_script_compiles_its_own_blocks(ranks, how, when):
    def run():
        backend = Backend()
        check(Net, config_for(3), backend, **{when: how})
        assert (backend.graphs, backend.runs) == (1, 18)

    ranks(2).run(run)


class Adapted(nn.Module):
    """LoRA, on a layer that is frozen."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def with_lora():
    model = Net()
    for block in model.blocks.requires_grad_(False):
        block.up = Adapted(block.up)
    return model


@pytest.mark.parametrize(("stage", "make_model"), [(2, Net), (3, with_lora)])
def test_the_configs_checkpointing(ranks, stage, make_model):
    def run():
        backend = Backend()
        config = config_for(stage, activation_checkpointing={"enabled": True})
        check(make_model, config, backend, after=by_engine)
        assert (backend.graphs, backend.runs) == (1, 18)

    ranks(2).run(run)


def test_cpu_checkpointing_moves_each_blocks_input(ranks):
    def loss_of(model, rank, index):
        before = len(replay.host_storages)
        loss = plain_loss(model, rank, index)
        assert len(replay.host_storages) - before == (0 if isinstance(model, Net) else 3)
        return loss

    def run():
        config = config_for(3, activation_checkpointing={"cpu_checkpointing": True})
        check(Net, config, Backend(), after=by_engine, loss_of=loss_of)

    ranks(2).run(run)


@pytest.mark.parametrize("name", ["Recomputed", "FrozenWithAdapterNonReentrant", "TinyAndEmpty"])
def test_odd_model(ranks, name):
    def run():
        make_model, loss_of = CASES[name]
        config = config_for(3, same_host_transport=False)
        check(make_model, config, Backend(), after=lambda e, b: e.compile(b), loss_of=loss_of)

    ranks(2).run(run)


class CheckpointsAPart(Block):
    def __init__(self):
        super().__init__()
        self.part = Block()

    def forward(self, x):
        return checkpoint(self.part, super().forward(x), use_reentrant=False)


def test_a_part_of_a_block_is_compiled_after_initialize(ranks):
    def make_model():
        return nn.Sequential(nn.Linear(8, 8), *(CheckpointsAPart() for _ in range(3)))

    def compile_parts(engine, backend):
        for block in engine.module[1:]:
            block.part.compile(backend=backend, fullgraph=True)

    def run():
        backend = Backend()
        check(make_model, config_for(3), backend, after=compile_parts)
        assert (backend.graphs, backend.runs) == (1, 36)

    ranks(2).run(run)


class Breaks(Block):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        torch._dynamo.graph_break()
        return x + self.down(hidden.tanh())


def test_graph_breaks_inside_a_block(ranks):
    def make_model():
        return nn.Sequential(nn.Linear(8, 8), *(Breaks() for _ in range(3)))

    def run():
        backend = Backend()
        check(make_model, config_for(3), backend, after=lambda e, b: e.compile(b))
        assert (backend.graphs, backend.runs) == (2, 36)

    ranks(2).run(run)


@pytest.mark.parametrize("stage", [2, 3])
def test_reduce_scatters_overlap_backward(ranks, stage):
    def run():
        model, events, reduce_grads = Net(depth=4), [], Bucket.reduce_grads

        def note(bucket, *arguments):
            events.append(bucket.plan.infos[0].name)
            reduce_grads(bucket, *arguments)

        model.blocks[0].register_full_backward_pre_hook(lambda *_: events.append("first block"))
        with engine_for(model, config_for(stage)) as engine:
            engine.compile(Backend())
            with mock.patch.object(Bucket, "reduce_grads", note):
                engine.backward(plain_loss(engine, 0, 0))
        early = {name[: len("blocks.0")] for name in events[: events.index("first block")]}
        assert early >= {"blocks.2", "blocks.3"}

    ranks(2).run(run)


def check_resharding(backend):
    """The storages are watched too, since a graph's saved weights could keep them alive."""
    model, storages, peaks = Net(depth=8), [], []

    def count(*_):
        unsharded = [b.up.weight for b in model.blocks if b.up.weight.ds_status.name == "AVAILABLE"]
        storages.extend(StorageWeakRef(weight.untyped_storage()) for weight in unsharded)
        peaks.append(len({each.cdata for each in storages if not each.expired()}))

    for block in model.blocks:
        block.register_forward_hook(torch.compiler.disable(count))
        block.up.weight.register_hook(count)
    config = config_for(3, zero={"stage3_max_reuse_distance": 0}, same_host_transport=False)
    with engine_for(model, config) as engine:
        by_engine(engine, backend)
        parity.train_engine(engine, plain_loss, 1)  # The compiler keeps its example until backward.
        peaks.clear()
        loss = plain_loss(engine, 0, 1)
        assert storages and all(each.expired() for each in storages)
        engine.backward(loss)
    assert len(peaks) == 16 and min(peaks) == 1 and max(peaks) <= 2


def test_saved_weights_are_resharded_and_freed(ranks):
    ranks(2).run(lambda: check_resharding(Backend()))


@pytest.mark.frameworks
def test_deepcompile_selects_inductor(ranks):
    def run():
        torch.compiler.reset()
        stats = torch._dynamo.utils.counters["stats"]
        before = stats["unique_graphs"]
        check(Net, config_for(3, compile={"deepcompile": True}), None)
        assert stats["unique_graphs"] == before + 1
        check_resharding("inductor")

    ranks(2).run(run)


def test_the_scripts_backend_replaces_deepcompiles_and_serves_added_blocks(ranks):
    def run():
        backend, model = Backend(), Net()
        with engine_for(model, config_for(3, compile={"deepcompile": True})) as engine:
            assert engine.is_compiled
            engine.compile(backend, {"fullgraph": True})
            parity.train_engine(engine, plain_loss, 1)
            model.blocks.append(seeded(Block))
            engine.optimizer.add_param_group({"params": model.blocks[-1].parameters()})
            parity.train_engine(engine, plain_loss, 1)
        assert (backend.graphs, backend.runs) == (1, 3 + 4)

    ranks(2).run(run)


def test_a_copy_of_a_compiled_model_is_an_ordinary_model(ranks):
    def run():
        model = Net()
        # This class copies all of a module's attributes.
        nn.utils.parametrizations.weight_norm(model.blocks[0].up)
        with engine_for(model, config_for(3)) as engine:
            engine.compile(backend := Backend())
            with GatheredParameters(model.parameters()):
                twin = copy.deepcopy(model)
            twin(batch(0, 0)).sum().backward()
        assert backend.runs == 0
        assert all(parameter.grad is not None for parameter in twin.parameters())

    ranks(2).run(run)


def test_a_model_without_blocks_is_compiled_whole(ranks):
    def run():
        backend = Backend()
        check(Block, config_for(2), backend, after=by_engine)
        assert (backend.graphs, backend.runs) == (1, 6)
        check(Block, config_for(3), Backend(), after=lambda e, b: e.compile(b))

    ranks(2).run(run)


def test_what_cannot_be_compiled_says_so(ranks):
    def run():
        with engine_for(Block(), config_for(3)) as engine:
            with pytest.raises(UnsupportedError, match="fullgraph=True needs blocks"):
                engine.compile(compile_kwargs={"fullgraph": True})
            with pytest.raises(UnsupportedError, match="compiled autograd"):
                engine.compile(compiled_autograd_enabled=True)
            assert not engine.is_compiled

    ranks(2).run(run)


@pytest.mark.frameworks
@pytest.mark.parametrize("checkpointing", [False, True])
def test_llamas_blocks_share_a_graph_despite_its_kv_cache(ranks, checkpointing):
    def make_model():
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=3, **sizes)
        return transformers.LlamaForCausalLM(config)

    def loss_of(model, rank, index):
        tokens = batch(rank, index, 2, 6, 8).argmax(-1)
        with torch.no_grad():
            assert model(tokens).past_key_values.get_seq_length() == 6
        return model(tokens, labels=tokens).loss

    def run():
        backend = Backend()
        config = config_for(3, activation_checkpointing={"enabled": checkpointing})
        check(make_model, config, backend, after=by_engine, loss_of=loss_of)
        assert (backend.graphs, backend.runs) == (1, 18)

    ranks(2).run(run)
