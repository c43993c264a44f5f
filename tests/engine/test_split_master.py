"""In bf16, stage 3 keeps no whole master weights, and gets the bits that it would with them."""

import contextlib
import gc
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import zerocore
from tests.checkpoint.runs import BF16, OFFLOAD, assert_same, state_of, weights_of
from tests.parity import Net, adamw, batch, config_for, engine_for, seeded, sgd, train_engine
from zerocore.checkpoint import writer
from zerocore.op_builder import SplitMaster
from zerocore.optim import building
from zerocore.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from zerocore.zero.plan import declare_buffers
from zerocore.zero.store import REMAINDER


def whole_masters():
    """A block in which engines are built with fp32 masters."""
    return mock.patch.object(building, "declare_buffers", lambda *all: declare_buffers(*all[:3]))


def wide():
    return nn.Sequential(nn.Linear(8, 515), nn.Linear(515, 515), nn.Linear(515, 515))


def small():
    return Net(depth=1)


def loss_of(engine, rank, index):
    return engine(batch(rank, index).bfloat16()).float().square().mean()


def stores(engine):
    return [bucket.store for bucket in engine.train_state.model.trained_buckets]


def count_ties(engine):
    return sum(int((store[REMAINDER] == -0x8000).sum()) for store in stores(engine))


def make_ties(engine):
    """Half of a toy model's masters. Training alone makes one in 2^16."""
    for parameter in engine.module.parameters():
        master = safe_get_full_fp32_param(parameter)
        master.view(-1).view(torch.int32)[::2].bitwise_and_(-0x10000).bitwise_or_(0x8000)
        safe_set_full_fp32_param(parameter, master)


@contextlib.contextmanager
def editing(parameter):
    with zerocore.zero.GatheredParameters(parameter, modifier_rank=0), torch.no_grad():
        yield parameter


def test_training_has_the_bits_of_stage_2(ranks):
    def train(stage):
        config, ties = config_for(stage, gradient_clipping=0, **BF16), 0
        with engine_for(seeded(wide), config, adamw) as engine:
            for step in range(3):
                train_engine(engine, loss_of, 1, first_step=step)
                ties += stage == 3 and count_ties(engine)
            return ties, (state_of(engine), weights_of(engine))

    def check():
        (ties, split), (_, whole) = train(3), train(2)
        assert ties
        assert_same(split, whole)

    ranks(2).run(check)


def edit_some(engine, _):
    with editing(engine.module.stem.weight) as weight:
        weight[::2] *= 3
        weight[1] = 0


def try_other_weights(engine, _):
    with editing(engine.module.stem.weight) as weight:
        kept = weight.clone()
        weight.fill_(1)
    with editing(weight):
        weight.copy_(kept)


def edit_while_offloaded(engine, _):
    for kinds in (["hp_params"], ["lp_params"], None):
        edit_some(engine, _)
        engine.offload_states(kinds)
        make_ties(engine)
        edit_some(engine, _)
        engine.reload_states()


def rebuild(engine, _):
    edit_some(engine, _)
    engine.module.stem.extra = nn.Parameter(torch.ones(37))
    engine.optimizer.add_param_group({"params": [engine.module.stem.extra]})


def reload_state_dict(engine, _):
    torch.save(engine.optimizer.state_dict(), file := io.BytesIO())
    train_engine(engine, loss_of, 1)
    engine.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def reload_checkpoint(engine, folder):
    edit_some(engine, folder)
    with mock.patch.object(writer, "CHUNK_BYTES", 64):
        engine.save_checkpoint(folder, async_save=engine.global_steps > 1)
    train_engine(engine, loss_of, 1)
    engine.load_checkpoint(folder)


@pytest.mark.parametrize(("size", "zero"), [(1, {}), (4, {"zero_hpz_partition_size": 2})])
def test_whatever_happens_between_steps_gives_the_bits_of_whole_masters(
    ranks, tmp_path, size, zero
):
    events = [edit_some, try_other_weights, edit_while_offloaded, rebuild, reload_state_dict]

    def train():
        with engine_for(seeded(small), config_for(3, zero=zero, **BF16), adamw) as engine:
            for event in [reload_checkpoint, *events, reload_checkpoint]:
                make_ties(engine)
                event(engine, tmp_path)
                train_engine(engine, loss_of, 1)
            return stores(engine)[0].is_split, (state_of(engine), weights_of(engine))

    def check():
        is_split, split = train()
        with whole_masters():
            was_split, whole = train()
        assert is_split and not was_split
        assert_same(split, whole)

    ranks(size).run(check)


@pytest.mark.parametrize(("first", "second"), [(3, 2), (2, 3)])
def test_masters_move_between_stages(ranks, tmp_path, first, second):
    def save_and_hand_over():
        model = seeded(small)
        with engine_for(model, config_for(first, **BF16), adamw) as old:
            make_ties(old)
            old.save_checkpoint(tmp_path)
            state = state_of(old)
            with engine_for(model, config_for(second, **BF16), adamw) as new:
                assert_same(state_of(new), state)
        return state

    def load():
        with engine_for(small(), config_for(second, **BF16), adamw) as engine:
            engine.load_checkpoint(tmp_path)
            return state_of(engine)

    saved = ranks(2).run(save_and_hand_over)[0]
    assert_same(ranks(3).run(load)[0], saved)


def test_an_edit_of_ds_tensor_is_kept(ranks):
    def check():
        with engine_for(seeded(small), config_for(3, **BF16), adamw) as engine:
            weight = engine.module.stem.weight
            for value in (0.0, -0.0, torch.inf, 1 + 2**-7):
                make_ties(engine)
                weight.ds_tensor.fill_(value)
                assert (safe_get_full_fp32_param(weight).bfloat16() == value).all()

    ranks(2).run(check)


def test_no_call_joins_more_than_a_chunk_or_a_fragment(ranks, tmp_path):
    def check():
        join, joined, most = SplitMaster.join, [], []

        def watched(master):
            joined.append(StorageWeakRef((tensor := join(master)).untyped_storage()))
            most.append(sum(not storage.expired() for storage in joined))
            return tensor

        config, watching = config_for(3, **BF16), mock.patch.object(SplitMaster, "join", watched)
        with engine_for(seeded(small), config, adamw) as engine, watching:
            train_engine(engine, loss_of, 1)
            assert engine.optimizer.state_dict() and engine.optimizer.state and not joined
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
            rebuild(engine, tmp_path)
            train_engine(engine, loss_of, 1)
        assert max(most) <= 2

    ranks(2).run(check)


def test_other_settings_keep_whole_masters(ranks):
    def check():
        for config, optimizer in [
            (config_for(2, **BF16), adamw),
            (config_for(3, **BF16), sgd),
            (config_for(3, fp16={"enabled": True}), adamw),
            (config_for(3, zero=OFFLOAD, **BF16), adamw),
            (config_for(3, zero={"offload_param": {"device": "cpu"}}, **BF16), adamw),
            (config_for(3, zero={"stage3_param_persistence_threshold": 999}, **BF16), adamw),
        ]:
            with engine_for(seeded(small), config, optimizer) as engine:
                assert not any(store.is_split for store in stores(engine))

    ranks(1).run(check)


def test_bytes_for_each_parameter_when_forward_ends(ranks):
    def live_bytes():
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def measure():
        before = live_bytes()
        model = nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(4)))
        model.append(nn.Linear(256, 8))
        count = sum(parameter.numel() for parameter in model.parameters())
        # The two blocks that are kept for backward would be most of so shallow a model.
        config = config_for(3, zero={"stage3_max_reuse_distance": 0}, same_host_transport=False)
        with engine_for(model, config | BF16, adamw) as engine:
            train_engine(engine, loss_of, 1)
            loss = loss_of(engine, 0, 0)
            held = live_bytes() - before
            engine.backward(loss)
        return held / (count / dist.get_world_size())

    assert all(12.125 <= size <= 12.6 for size in ranks(2).run(measure))
