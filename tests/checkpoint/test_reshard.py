"""Loading into another shape of job, and parameters that belong to some ranks only."""

import shutil
import types

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zerocore
from tests.checkpoint.runs import (
    BF16,
    FP16,
    OFFLOAD,
    ZENFLOW,
    Zoo,
    assert_same,
    files_in,
    loaded_state,
    save_trained,
    started,
    state_of,
    train,
    weights_of,
)
from tests.checkpoint.test_resume import check_resume
from tests.parity import STAGES, Net, adamw, config_for, engine_for, full_weights, seeded
from zerocore.checkpoint import writer
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint
from zerocore.checkpoint.manifest import Array, Chunk
from zerocore.errors import CheckpointError

NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}


@pytest.mark.parametrize("stage", STAGES)
def test_saved_on_two_ranks_and_loaded_on_one_and_three(ranks, tmp_path, stage):
    expected = ranks(2).run(save_trained, tmp_path, config_for(stage))[0]
    for size, other in [(1, (stage + 1) % 4), (3, 3 - stage), (3, stage)]:
        for state in ranks(size).run(loaded_state, tmp_path, config_for(other)):
            assert_same(state, expected)


def test_training_goes_on_as_in_plain_pytorch(ranks, tmp_path):
    data = torch.linspace(-20, 20, 6 * 12 * 8).sin().view(6, 12, 8)
    reference = seeded(Net)
    optimizer = adamw(reference.parameters())
    for batch in data:
        reference(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def two_steps(stage):
        config = config_for(stage, gradient_clipping=0)
        with engine_for(seeded(Net), config, adamw) as engine:
            engine.load_checkpoint(tmp_path)
            for batch in data[engine.global_steps :][:2].to(engine.device):
                own = batch.chunk(engine.world_size)[engine.global_rank]
                engine.backward(engine(own).square().mean())
                engine.step()
            engine.save_checkpoint(tmp_path)
            return full_weights(engine.module)

    for size, stage in [(2, 2), (3, 3), (1, 0)]:
        weights = ranks(size).run(two_steps, stage)[0]
    expected = dict(reference.named_parameters())
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (config_for(2, zero=OFFLOAD, **BF16), config_for(3)),
        (config_for(1), config_for(3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}, **FP16)),
    ],
)
def test_another_precision_and_offload(ranks, tmp_path, saving, loading):
    saved = ranks(2).run(save_trained, tmp_path, saving)[0]

    def load():
        with started(loading, seed=1) as engine:
            engine.load_checkpoint(tmp_path)
            state = state_of(engine)
            assert all(state[key].equal(saved[key]) for key in saved if "exp_avg" in key)
            for name, weight in weights_of(engine).items():
                assert_same(weight, saved.get(name, saved.get((name, "master"))).to(weight.dtype))
            assert_same(state["stem.weight", "master"], saved["stem.weight", "master"])
            assert engine.train_state.loss_scaler.scale == (2**10 if engine.fp16_enabled() else 1)

    ranks(3).run(load)


def test_from_float64_to_float32(ranks, tmp_path):
    def run():
        with started(config_for(1), make_model=lambda: Zoo().double()) as engine:
            train(engine, 1)
            engine.save_checkpoint(tmp_path)
            moment = state_of(engine)["stem.weight", "exp_avg"]
        assert_same(loaded_state(tmp_path)["stem.weight", "exp_avg"], moment.float())

    ranks(1).run(run)


def test_zenflows_pending_update_reaches_an_engine_without_it(ranks, tmp_path):
    def run():
        with started(config_for(2, zero=ZENFLOW)) as engine:
            train(engine, 2)
            engine.save_checkpoint(tmp_path)
            before = weights_of(engine)
            engine.flush()
            landed = weights_of(engine)
        assert not torch.equal(before["stem.weight"], landed["stem.weight"])
        exported = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
        assert_same({name: exported[name] for name in landed}, landed)
        with started(config_for(3), seed=1) as engine:
            engine.load_checkpoint(tmp_path)
            assert_same(weights_of(engine), landed)
            train(engine, 1)

    ranks(2).run(run)


def test_many_chunks_and_files(ranks, tmp_path):
    def save():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writer, "CHUNK_BYTES", 40)
            patch.setattr(writer, "FILE_BYTES", 2000)
            return save_trained(tmp_path, config_for(0))

    expected = ranks(2).run(save)[0]
    assert len(list(tmp_path.rglob("rank00001-*"))) > 2
    assert_same(ranks(3).run(loaded_state, tmp_path)[0], expected)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9))),
    st.integers(0, 30),
    st.integers(0, 20),
)
def test_a_range_is_covered_once_by_chunks_that_have_it(spans, first, length):
    chunks = sorted(Chunk(start, start + size, "", 0, "") for start, size in spans)
    stored = {element for chunk in chunks for element in range(chunk.start, chunk.stop)}
    runs = list(Array(dtype="uint8", numel=50, chunks=chunks).cover(first, first + length))
    assert [e for _, start, stop in runs for e in range(start, stop)] == [
        *range(first, first + length)
    ]
    for chunk, start, stop in runs:
        if chunk is None:
            assert stored.isdisjoint(range(start, stop))
        else:
            assert chunk.start <= start < stop <= chunk.stop


class WithExperts(Zoo):
    def __init__(self):
        super().__init__()
        rank = dist.get_rank()
        self.own = zerocore.mark_local(nn.Linear(8, 2 + rank))
        self.pair = zerocore.mark_local(nn.Linear(8, 8), [0, 1] if rank < 2 else [2])

    def forward(self, x):
        return self.own(self.pair(super().forward(x)))


@pytest.mark.parametrize("stage", [0, 3])
def test_local_parameters_return_to_their_owners(ranks, tmp_path, stage):
    outcomes = ranks(3).run(check_resume, tmp_path, config_for(stage), make_model=WithExperts)
    assert [len(state["own.bias", "master"]) for _, state, _ in outcomes] == [2, 3, 4]
    exported = get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    assert [len(exported[f"own.bias{end}"]) for end in ("", ".rank1", ".rank2")] == [2, 3, 4]

    def load_on_fewer():
        with started(config_for(stage), seed=1, make_model=WithExperts) as engine:
            own = weights_of(engine)["own.weight"]
            with pytest.raises(CheckpointError, match=r"own.weight was local to ranks \[0\] of 3"):
                engine.load_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path, load_module_strict=False)
            assert_same(weights_of(engine)["own.weight"], own)
            assert_same(weights_of(engine)["stem.weight"], exported["stem.weight"])

    ranks(2).run(load_on_fewer)


def test_model_parallel_ranks_keep_their_own_parts(ranks, tmp_path):
    def make_part():
        model = Zoo()
        model.stem.weight.data += dist.get_rank() % 2
        model.stem.weight.tensor_model_parallel = True
        return model

    def run():
        rank = dist.get_rank()
        data = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
        model = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
        mpu = types.SimpleNamespace(
            get_data_parallel_group=lambda: data, get_model_parallel_group=lambda: model
        )
        _, state, _ = check_resume(tmp_path, config_for(3), make_model=make_part, mpu=mpu)
        with started(config_for(1), make_model=make_part, mpu=mpu) as engine:
            engine.save_checkpoint(tmp_path, async_save=True).wait()
            engine.save_16bit_model(tmp_path)
        return state["stem.weight", "master"]

    parts = ranks(4).run(run)
    assert torch.equal(parts[0], parts[2]) and not torch.equal(parts[0], parts[1])
    assert {"pytorch_model.bin", "mp_rank_01_pytorch_model.bin"} < set(files_in(tmp_path))
    with pytest.raises(CheckpointError, match="2 model-parallel ranks"):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path)

    def load_without_mpu():
        with pytest.raises(CheckpointError, match="2 model-parallel ranks, and this job has 1"):
            loaded_state(tmp_path)

    ranks(1).run(load_without_mpu)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_each_node_on_its_own_disk(ranks, tmp_path, stage):
    def run():
        own = tmp_path / f"node{dist.get_rank() // 2}"
        check_resume(own, config_for(stage, **NODE_LOCAL))
        return save_trained(own, config_for(stage, **NODE_LOCAL))

    def load_one_node():
        with pytest.raises(CheckpointError, match=r"rank00002.* missing. It has elements \d+ to"):
            loaded_state(tmp_path / "node0")

    expected = ranks(3).run(run)[0]
    assert not list(tmp_path.glob("node1/**/rank00000*"))
    if stage:
        ranks(1).run(load_one_node)
        shutil.copytree(tmp_path / "node1", tmp_path / "node0", dirs_exist_ok=True)
    assert_same(ranks(1).run(loaded_state, tmp_path / "node0")[0], expected)


def test_node_local_storage_on_a_disk_that_is_shared_after_all(ranks, tmp_path):
    (tmp_path / "node0").mkdir()
    (tmp_path / "node1").symlink_to(tmp_path / "node0")

    def run():
        for steps in (1, 2):
            own, config = tmp_path / f"node{dist.get_rank()}", config_for(1, **NODE_LOCAL)
            expected = save_trained(own, config, steps, tag="same", keep_last=1)
        assert_same(loaded_state(own, config), expected)

    ranks(2).run(run)
    assert len(list(tmp_path.glob("node0/same/generation-*"))) == 1
