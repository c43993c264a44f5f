"""A resumed run equals an unbroken one, bit for bit."""

import argparse
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.checkpoint.runs import (
    BF16,
    FP16,
    OFFLOAD,
    ZENFLOW,
    Zoo,
    assert_same,
    save_trained,
    started,
    state_of,
    train,
)
from tests.parity import STAGES, TRANSPORTS, config_for, sgd
from tests.ranks import logged
from zerocore.checkpointing import get_cuda_rng_tracker


def outcome(engine, micro_steps):
    losses = train(engine, micro_steps)
    counters = engine.micro_steps, engine.skipped_steps, engine.train_state.loss_scaler.state_dict()
    return losses, state_of(engine), counters


def check_resume(folder, config, before=3, after=4, stepped=0, **arguments):
    with started(config, **arguments) as engine:  # This run never saves.
        train(engine, before)
        expected = outcome(engine, after)
    with started(config, **arguments) as engine:
        train(engine, before)
        assert engine.save_checkpoint(folder) is True
        assert_same(outcome(engine, after), expected)
    with started(config, seed=1, **arguments) as engine:
        train(engine, stepped)
        groups = list(engine.optimizer.param_groups)
        engine.load_checkpoint(folder)
        assert_same(outcome(engine, after), expected)
        assert all(a is b for a, b in zip(groups, engine.optimizer.param_groups, strict=True))
    return expected


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage(ranks, tmp_path, stage, same_host):
    ranks(2).run(check_resume, tmp_path, config_for(stage, same_host_transport=same_host))
    assert (tmp_path / "latest").read_text() == "global_step3"


@pytest.mark.parametrize("stage", STAGES)
def test_in_the_middle_of_a_window_into_an_engine_that_has_stepped(ranks, tmp_path, stage):
    ranks(2).run(check_resume, tmp_path, config_for(stage, gas=3, **BF16), before=5, stepped=4)


@pytest.mark.parametrize("stage", [0, 3])
def test_between_backward_and_step(ranks, tmp_path, stage):
    def run():
        with started(config_for(stage)) as engine:
            engine.backward(engine(next(engine.batches)).sum())
            engine.save_checkpoint(tmp_path)
            engine.step()
            expected = state_of(engine)
        with started(config_for(stage), seed=1) as engine:
            engine.load_checkpoint(tmp_path)
            engine.step()
            assert_same(state_of(engine), expected)

    ranks(2).run(run)


def test_a_window_that_no_longer_fits_is_dropped_with_a_warning(ranks, tmp_path):
    def run():
        save_trained(tmp_path, config_for(1, gas=3), steps=5)
        with started(config_for(1, gas=2)) as engine, logged() as messages:
            engine.load_checkpoint(tmp_path)
            assert not engine.train_state.model.reducer.has_local_sums
            train(engine, 1)
            assert engine.global_steps == 1
            assert engine.is_gradient_accumulation_boundary()
        return messages

    assert "gradients are dropped" in ranks(2).run(run)[0][0]


@pytest.mark.parametrize(
    ("size", "config", "before"),
    [
        (1, config_for(3), 0),
        (2, config_for(1), 6),  # The end of an epoch.
        (3, config_for(3, gas=2, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}, **BF16), 3),
        (2, config_for(1, gas=2, zero=OFFLOAD), 3),
        (2, config_for(3, zero={"stage3_param_persistence_threshold": 20}), 2),
        (2, config_for(3, zero={"zero_hpz_partition_size": 2}), 2),
    ],
)
def test_other_jobs(ranks, tmp_path, size, config, before):
    ranks(size).run(check_resume, tmp_path, config, before=before, stepped=1)


@pytest.mark.parametrize("before", [2, 3])
def test_zenflow_with_work_pending(ranks, tmp_path, before):
    ranks(2).run(check_resume, tmp_path, config_for(2, zero=ZENFLOW), before=before, stepped=3)


def test_loss_scale_and_skips(ranks, tmp_path):
    config = config_for(2, fp16=FP16["fp16"] | {"initial_scale_power": 18})
    _, state, (_, skipped, scaler) = ranks(2).run(check_resume, tmp_path, config, 8, 6)[0]
    assert 0 < skipped < state["steps"]
    assert scaler["clean_steps"] > 0


def numpy_cosine(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))


@pytest.mark.parametrize(
    ("stage", "make_optimizer", "scheduler"),
    [
        (3, sgd, partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9)),
        (2, torch.optim.NAdam, numpy_cosine),
        (0, torch.optim.Adafactor, None),
    ],
)
def test_the_scripts_own_optimizer_and_scheduler(ranks, tmp_path, stage, make_optimizer, scheduler):
    def make_model():
        model = Zoo()
        del model.nothing  # Adafactor divides by its size.
        return model

    arguments = {"make_model": make_model, "make_optimizer": make_optimizer, "scheduler": scheduler}
    ranks(2).run(check_resume, tmp_path, config_for(stage), **arguments)


class Odd(nn.Module):
    """Complex, double, transposed and integer parameters, and a sparse buffer."""

    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.complex64))
        self.wide = nn.Linear(8, 8).double().weight
        self.turned = nn.Parameter(torch.randn(8, 8).t(), requires_grad=False)
        self.codes = nn.Parameter(torch.randint(1, 9, (8,), dtype=torch.int8), requires_grad=False)
        self.register_buffer("graph", torch.randn(8, 8).relu().to_sparse())

    def forward(self, x):
        x = (x * self.phase).abs() @ self.turned @ self.graph.to_dense() / self.codes
        return x.double() @ self.wide


@pytest.mark.parametrize("stage", [1, 3])
def test_unusual_tensors(ranks, tmp_path, stage):
    ranks(2).run(check_resume, tmp_path, config_for(stage), make_model=Odd)


def test_named_random_streams(ranks, tmp_path):
    def draw():
        with get_cuda_rng_tracker().fork():
            return torch.rand(3)

    def run():
        with started(config_for(1)) as engine:
            zerocore.checkpointing.model_parallel_cuda_manual_seed(5)
            engine.save_checkpoint(tmp_path)
            expected = draw()
            engine.load_checkpoint(tmp_path)
            assert_same(draw(), expected)
            get_cuda_rng_tracker().reset()

    ranks(1).run(run)


def test_client_state_keeps_its_types_and_its_rank(ranks, tmp_path):
    def client_state():
        return {
            "rank": dist.get_rank(),
            "pair": (1, math.inf),
            "by_number": {3: "c"},
            "args": argparse.Namespace(lr=np.float32(0.5)),
        }

    def run():
        with started(config_for(2)) as engine:
            train(engine, 2)
            engine.save_checkpoint(tmp_path, 7, client_state() | {"seen": torch.arange(3)})
            path, loaded = engine.load_checkpoint(tmp_path, 7)
        assert path == str(tmp_path / "7" / "manifest.json")
        assert loaded.pop("seen").tolist() == [0, 1, 2]
        counters = {"global_steps": 2, "global_samples": 16, "skipped_steps": 0}
        assert loaded == client_state() | counters

    ranks(2).run(run)
