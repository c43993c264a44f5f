"""Activation checkpointing from the config."""

import copy
import inspect
import logging
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parity import (
    STAGES,
    TRANSPORTS,
    Block,
    Net,
    batch,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
    seeded,
)
from tests.ranks import logged
from zerocore.config import load_config
from zerocore.errors import UsageError
from zerocore.recompute import replay
from zerocore.recompute.blocks import Recomputation


def recompute(model, **section):
    config = load_config({"activation_checkpointing": section or {"enabled": True}})
    return Recomputation(model, config)


def count_runs(model):
    """A list that gains each block's index whenever its first layer runs."""
    runs = []
    for index, block in enumerate(model.blocks):
        block.norm.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    return runs


def assert_same_training(reference, loss_of, **section):
    model = copy.deepcopy(reference)
    recompute(model, **section)
    for each in (model, reference):
        torch.manual_seed(1)
        for _ in range(3):  # The first call of a block differs from the later ones.
            loss_of(each).backward()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    gradients = [[p.grad for p in each.parameters()] for each in (model, reference)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


class DropoutBlock(Block):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.3)) * self.gain


def dropout_net():
    model = Net()
    model.blocks = nn.ModuleList(DropoutBlock() for _ in range(3))
    return model


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_gradients_stay_the_same_with_dropout_and_autocast(ranks, stage, same_host):
    def autocast_loss(model, rank, index):
        with torch.autocast(batch(0, 0).device.type, torch.bfloat16):
            return plain_loss(model, rank, index)

    for section in ({"enabled": True}, {"cpu_checkpointing": True}):
        config = config_for(stage, 2, same_host_transport=same_host)
        config["activation_checkpointing"] = section
        ranks(2).run(check_parity, dropout_net, config)
        ranks(2).run(check_parity, dropout_net, config, autocast_loss, steps=1)


def test_engine_reports_the_blocks_and_unwraps_them(ranks):
    def run():
        model = seeded(Net)
        runs = count_runs(model)
        config = config_for(3, activation_checkpointing={"enabled": True})
        with logged(logging.INFO) as messages, engine_for(model, config) as engine:
            engine.backward(plain_loss(engine, 0, 0))
        return runs, messages, ["forward" in vars(block) for block in model.blocks]

    runs, messages, wrapped = ranks(2).run(run)[0]
    assert runs == [0, 1, 2, 2, 1, 0]
    assert "activation checkpointing: 3 of 3 blocks" in messages
    assert wrapped == [False] * 3


@pytest.mark.parametrize(
    ("section", "again"),
    [
        ({"partition_activations": True}, [3, 2, 1, 0]),
        ({"cpu_checkpointing": True}, [3, 2, 1, 0]),
        ({"cpu_checkpointing": True, "enabled": False}, []),
        ({"enabled": True, "every": 2}, [2, 0]),
        ({"enabled": True, "modules": ["Block", "LayerNorm"], "every": 3}, [3, 0]),
        ({"enabled": True, "modules": ["Net"]}, [0, 1, 2, 3]),
    ],
)
def test_keys_choose_the_blocks(section, again):
    model = Net(4)
    runs = count_runs(model)
    recompute(model, **section)
    model(torch.randn(4, 8)).sum().backward()
    assert runs[4:] == again


@pytest.mark.parametrize(
    ("model", "modules", "expected"),
    [
        (nn.Sequential(nn.Linear(2, 2), nn.ReLU()), [], "found no blocks"),
        (Net(), ["Blok"], "names Blok, but the model has no blocks of that class. Choose from Bl"),
    ],
)
def test_finding_no_block_is_a_warning(model, modules, expected):
    with logged() as messages:
        summary = recompute(model, enabled=True, modules=modules).summary
    assert summary == "activation checkpointing: 0 of 0 blocks"
    assert len(messages) == 1 and expected in messages[0]


@pytest.mark.parametrize("reentrant", [True, False])
def test_blocks_that_the_model_checkpoints_are_not_wrapped_twice(reentrant):
    model = Net()
    runs = count_runs(model)
    recompute(model)
    first, second, third = model.blocks
    x = checkpoint(first, torch.randn(4, 8, requires_grad=True), use_reentrant=reentrant)
    checkpoint(nn.Sequential(second, third), x, use_reentrant=reentrant).sum().backward()
    assert sorted(runs) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("on_host", [False, True])
def test_buffers_and_inputs_that_a_block_changes(on_host):
    def block():
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        return nn.Sequential(nn.LeakyReLU(0.5, inplace=True), spectral, nn.BatchNorm1d(8))

    model = nn.Sequential(nn.Linear(8, 8), *(block() for _ in range(5)))
    assert_same_training(
        model, lambda m: m(torch.randn(4, 8)).sin().sum(), enabled=True, cpu_checkpointing=on_host
    )


def test_arguments_keep_their_identity_and_structure():
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, dropout=0.2)

        def forward(self, query, *, key, earlier):
            return {"out": self.attention(query, key, key)[0] * sum(earlier)}

    def loss_of(blocks):
        states = [torch.randn(4, 8)]
        for block in blocks:
            states.append(block(states[-1], key=states[-1], earlier=states)["out"])
        return states[-1].sum()

    assert_same_training(nn.ModuleList(Attend() for _ in range(3)), loss_of)


def test_an_input_changed_afterwards_is_an_error():
    model = Net()
    recompute(model)
    x = model.stem(torch.randn(4, 8))
    x += model.blocks[0](x)
    with pytest.raises(UsageError, match=r"blocks\.0 cannot be recomputed.*in place"):
        x.sum().backward()


def test_cpu_checkpointing_keeps_only_host_copies_and_shares_them():
    model = Net()
    recompute(model, cpu_checkpointing=True)
    x = model.stem(torch.randn(4, 8))
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    loss = sum(block(x).sum() for block in model.blocks)
    del x
    assert storage.expired()
    assert [each.nbytes() for each in replay.host_storages] == [4 * 8 * 4]
    loss.backward()
    assert not replay.host_storages


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_the_model_uses_its_own_weights(duplicate):
    model = Net()
    recompute(model)
    other = duplicate(model)
    other(torch.randn(4, 8)).sum().backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in other.parameters())
    assert list(inspect.signature(other.blocks[0].forward).parameters) == ["x"]


def test_a_compiled_model_is_one_graph():
    model = seeded(Net)
    recompute(model)
    reference, x = seeded(Net), torch.randn(4, 8)
    torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum().backward()
    reference(x).sum().backward()
    torch.testing.assert_close(model.stem.weight.grad, reference.stem.weight.grad)


def tiny(family):
    transformers = pytest.importorskip("transformers")
    if family == "t5":
        config = transformers.T5Config(
            vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2
        )
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


TOKENS = torch.arange(12).view(2, 6)


@pytest.mark.parametrize("use_cache", [None, True])
@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_kv_cache_does_not_corrupt_the_recomputation(family, use_cache):
    def loss_of(model):
        return model(input_ids=TOKENS, labels=TOKENS, use_cache=use_cache).loss

    assert_same_training(tiny(family), loss_of)


def test_a_filled_cache_is_read_and_extended_once():
    def loss_of(model):
        cache = model(input_ids=TOKENS, use_cache=True).past_key_values
        model(input_ids=TOKENS, labels=TOKENS, past_key_values=cache).loss.backward(
            retain_graph=True
        )
        assert cache.get_seq_length() == 12
        return model(input_ids=TOKENS, labels=TOKENS, past_key_values=cache).loss

    assert_same_training(tiny("gpt2"), loss_of)


def test_the_default_cache_is_off_only_while_training():
    model = tiny("gpt2")
    recompute(model)
    assert model(input_ids=TOKENS).past_key_values is None
    assert model.config.use_cache
    with torch.no_grad():
        assert model(input_ids=TOKENS).past_key_values.get_seq_length() == 6


def test_hugging_face_checkpointing_is_left_to_itself():
    model = tiny("gpt2")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    runs = []
    model.transformer.h[0].ln_1.register_forward_pre_hook(lambda *_: runs.append(0))
    assert recompute(model).summary.endswith("0 of 2 blocks; the model checkpoints 2 itself")
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert len(runs) == 2
