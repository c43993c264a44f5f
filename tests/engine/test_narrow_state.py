"""Adam's moments in 8 or 16 bits, and bf16 weights without a master."""

import copy
import gc
import io
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import zerocore
from tests.checkpoint.runs import (
    BF16,
    FP16,
    OFFLOAD,
    ZENFLOW,
    assert_same,
    loaded_state,
    save_trained,
    started,
    state_of,
    train,
)
from tests.engine.test_split_master import loss_of, small
from tests.parity import (
    adamw,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
    train_engine,
    train_reference,
)
from zerocore import utils
from zerocore.checkpoint import writer
from zerocore.config import load_config
from zerocore.errors import ConfigError
from zerocore.op_builder import Quantized
from zerocore.zero.quantized_view import QuantizedView

INT8 = {"data_types": {"optimizer_state_dtype": "int8"}}
NO_MASTER = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
ALL_BF16 = {"bf16": NO_MASTER["bf16"] | {"bf16_optimizer_states": True}}
BOTH = OFFLOAD | {"offload_param": {"device": "cpu"}}


def test_training_follows_pytorchs_adamw(ranks):
    def moves(weights, start):
        return torch.cat([(weights[name] - start[name]).flatten() for name in start])

    def check():
        reference = seeded(small)
        start = copy.deepcopy(reference.state_dict())
        train_reference(reference, plain_loss, adamw(reference.parameters()), steps=10)
        expected = moves(reference.state_dict(), start)
        with engine_for(seeded(small), config_for(3, **INT8), adamw) as engine:
            train_engine(engine, plain_loss, 10)
            error = (moves(full_weights(engine.module), start) - expected).norm() / expected.norm()
        assert 1e-3 < error < 0.06  # A first moment's spacing is 6 to 12%.

    ranks(3).run(check)


@pytest.mark.parametrize("narrow", [INT8 | BF16, INT8 | NO_MASTER, ALL_BF16])
def test_the_bits_do_not_depend_on_ranks_stage_or_offload(ranks, narrow):
    def run(stage, zero, same_host):
        config = config_for(stage, zero=zero, gradient_clipping=0, **narrow)
        with engine_for(
            seeded(small), config | {"same_host_transport": same_host}, adamw
        ) as engine:
            generator = torch.Generator().manual_seed(0)
            for _ in range(3):
                engine.backward(loss_of(engine, 0, 0))
                for parameter in engine.module.parameters():  # A sum over ranks would round.
                    shape = getattr(parameter, "ds_shape", parameter.shape)
                    gradient = torch.randn(shape, generator=generator).bfloat16() ** 5
                    utils.safe_set_full_grad(parameter, gradient)
                engine.step()
            return {key: value for key, value in state_of(engine).items() if key != "samples"}

    (expected,) = ranks(1).run(run, 0, {}, True)
    for size, *case in [
        (2, 0, {}, True),
        (3, 3, {}, True),
        (3, 2, OFFLOAD, False),
        (2, 3, BOTH, True),
    ]:
        for state in ranks(size).run(run, *case):
            assert_same(state, expected)


def save_and_load(engine, folder):
    # Chunks that end inside blocks, read over state that has since grown far larger.
    with mock.patch.object(writer, "CHUNK_BYTES", 40):
        engine.save_checkpoint(folder, async_save=engine.zero_optimization_stage() == 3)
    train(engine, 1)
    weight = engine.module.stem.weight
    utils.safe_set_full_optimizer_state(weight, torch.full((8, 8), 1e9), "exp_avg_sq")
    engine.load_checkpoint(folder)


def reload_state_dict(engine, _):
    torch.save(engine.optimizer.state_dict(), file := io.BytesIO())
    utils.safe_set_full_optimizer_state(engine.module.stem.weight, torch.ones(8, 8), "exp_avg")
    engine.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def offload_and_reload(engine, _):
    engine.offload_states()
    assert engine.memory_report().device.optimizer == 0
    engine.reload_states()


def rebuild(engine, _):
    engine.module.stem.extra = nn.Parameter(torch.ones(37))
    engine.optimizer.add_param_group({"params": [engine.module.stem.extra]})


def get_and_set(engine, _):
    weight = engine.module.stem.weight
    master = utils.safe_get_full_fp32_param(weight)
    assert master.dtype is torch.float32
    utils.safe_set_full_fp32_param(weight, master)
    for key in ("exp_avg", "exp_avg_sq"):
        full = utils.safe_get_full_optimizer_state(weight, key)
        local = utils.safe_get_local_optimizer_state(weight, key)
        assert type(full) is type(local) is torch.Tensor
        utils.safe_set_local_optimizer_state(weight, 4 * local, key)
        assert_same(utils.safe_get_full_optimizer_state(weight, key), 4 * full)
        utils.safe_set_full_optimizer_state(weight, full, key)


@pytest.mark.parametrize(
    ("size", "config"),
    [
        (3, config_for(3, **INT8, **BF16)),
        (3, config_for(0, **INT8)),
        (2, config_for(2, zero=OFFLOAD, **INT8, **FP16)),
        (2, config_for(3, zero=BOTH, **ALL_BF16)),
    ],
)
def test_moving_the_state_about_changes_no_bit(ranks, tmp_path, size, config):
    def run(events):
        with started(config, scheduler=None) as engine:
            losses = train(engine, 2)
            for event in events:
                event(engine, tmp_path)
                losses += train(engine, 1)
            state = state_of(engine)
            return losses, {key: value for key, value in state.items() if "extra" not in str(key)}

    def check():
        events = [save_and_load, reload_state_dict, offload_and_reload, get_and_set, rebuild]
        (losses, state), (expected_losses, expected) = run(events), run([lambda *_: None] * 5)
        assert losses == expected_losses
        assert_same(state | {"lr": None}, expected | {"lr": None})

    ranks(size).run(check)


def test_checkpoints_move_between_ranks_and_dtypes(ranks, tmp_path):
    def widened(state):
        return {key: v.float() if torch.is_tensor(v) else v for key, v in state.items()}

    for name, narrow in {"int8": INT8, "bf16": ALL_BF16}.items():
        saved = ranks(2).run(save_trained, tmp_path / name, config_for(3, **narrow))[0]
        for config in (config_for(2, **narrow), config_for(3)):
            loaded = ranks(3).run(loaded_state, tmp_path / name, config)[0]
            assert_same(widened(loaded), widened(saved))

    saved = ranks(3).run(save_trained, tmp_path / "fp32", config_for(1))[0]
    loaded = ranks(2).run(loaded_state, tmp_path / "fp32", config_for(3, **INT8))[0]
    for key, value in saved.items():
        rtol = {"exp_avg": 2**-4, "exp_avg_sq": 2**-5}.get(key[1], 0)
        floor = 2**-14 * value.abs().max().item() if rtol and value.numel() else 0
        assert_close(loaded[key], value, rtol=rtol, atol=floor)


def test_no_call_decodes_more_than_a_chunk_or_a_fragment(ranks, tmp_path):
    def check():
        decode, lengths = Quantized.decode, []

        def watched(stored):
            lengths.append(len(stored.codes))
            return decode(stored)

        with engine_for(seeded(small), config_for(0, **INT8), adamw) as engine:
            with mock.patch.object(Quantized, "decode", watched):
                train_engine(engine, plain_loss, 2)
                assert engine.optimizer.state_dict() and engine.optimizer.state and not lengths
                with mock.patch.object(writer, "CHUNK_BYTES", 128):
                    engine.save_checkpoint(tmp_path)
            assert max(lengths) == 32

    ranks(1).run(check)


def test_a_view_of_8_bit_state_reads_and_writes_like_a_tensor():
    view = QuantizedView(Quantized(torch.zeros(60).char(), torch.zeros(4).byte()))
    plain = torch.zeros(60)
    for tensor in (view, plain):
        tensor.copy_(torch.arange(60) % 7)
        tensor.view(6, 10).t()[3].neg_()
        tensor.data[17:35] *= 2
        tensor[torch.tensor([0, 59])] = 8.0
        torch.add(tensor[:4], 1, out=tensor[40:44])
        torch._foreach_mul_(tensor.split(25)[1:], 0.5)
    assert view.tolist() == plain.tolist() == view.numpy().tolist()
    assert type(copy.deepcopy(view)) is torch.Tensor and view.sum() == plain.sum()


@pytest.mark.parametrize("zero", [{}, OFFLOAD])
def test_weights_without_a_master_keep_small_updates(ranks, zero):
    def check():
        model = nn.Linear(64, 64, bias=False)
        nn.init.ones_(model.weight)
        optimizer = {"type": "Adam", "params": {"lr": 2e-4}}  # A tenth of half a spacing.
        config = config_for(2, zero=zero, optimizer=optimizer, **ALL_BF16)
        with engine_for(model, config, None) as engine:
            for _ in range(20):
                engine.backward(engine(torch.ones(1, 64).to(model.weight)).sum())
                engine.step()
            assert 1 - model.weight.float().mean().item() == pytest.approx(20 * 2e-4, rel=0.05)

    ranks(2).run(check)


def test_other_optimizers_refuse_8_bits_and_keep_fp32_under_deepspeeds_keys(ranks):
    def check():
        with pytest.raises(ConfigError, match=r"optimizer_state_dtype needs Adam.* is SGD"):
            zerocore.initialize(model=(m := small()), optimizer=sgd(m.parameters()), config=refused)
        states = []
        with mock.patch.object(logging.Logger, "warning") as warning:
            for precision in (ALL_BF16, BF16):
                with engine_for(seeded(small), config_for(2, **precision), sgd) as engine:
                    train_engine(engine, loss_of, 2)
                    states.append(state_of(engine))
        assert_same(*states)
        assert "bf16_optimizer_states has no effect" in str(warning.call_args_list)

    refused = config_for(2, **INT8)
    ranks(1).run(check)
    with pytest.raises(ConfigError, match=r"(?s)optimizer_state_dtype.*ZenFlow"):
        load_config(config_for(2, zero=ZENFLOW, **INT8))


@pytest.mark.parametrize(
    ("narrow", "size"), [(INT8 | BF16, 6.25), (ALL_BF16, 6), (INT8 | NO_MASTER, 4.125)]
)
def test_bytes_for_each_parameter_when_forward_ends(ranks, narrow, size):
    def live_bytes():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def model():
        hidden = (nn.Linear(512, 512) for _ in range(4))
        return nn.Sequential(nn.Linear(8, 512), *hidden, nn.Linear(512, 8))

    def measure():
        before = live_bytes()
        with engine_for(model(), settings, adamw) as engine:
            train_engine(engine, loss_of, 1)
            loss = loss_of(engine, 0, 0)
            held, report = live_bytes() - before, engine.memory_report().device
            engine.backward(loss)
        return held * dist.get_world_size(), report.optimizer

    # The two blocks that are kept for backward would be most of so shallow a model.
    zero = {"stage3_max_reuse_distance": 0}
    settings = config_for(3, zero=zero, same_host_transport=False, **narrow)
    held, reported = ranks(2).run(measure)[0]
    count = sum(parameter.numel() for parameter in model().parameters())
    assert size <= held / count <= size + 0.15
    assert zerocore.memory.plan(model, config=settings, ranks=2).device.optimizer == reported
