"""Ranks that really disagree get an error that names both sides, and never hang."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import (
    STAGES,
    TRANSPORTS,
    Net,
    config_for,
    engine_for,
    mpu_of,
    plain_loss,
    sgd,
    train_engine,
)
from zerocore.comm.communicators import get_communicators
from zerocore.errors import ConfigError, RankLostError, RankMismatchError, UsageError
from zerocore.utils import safe_get_full_fp32_param


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", STAGES)
def test_different_calls(ranks, stage, same_host, tmp_path):
    def check():
        with engine_for(Net(), config_for(stage, same_host_transport=same_host)) as engine:
            rank, parameters = engine.global_rank, list(engine.parameters())
            saving = r"rank 0 in save_checkpoint.*ranks 1, 2 in step \(after backward\)"
            with pytest.raises(RankMismatchError, match=saving):
                train_engine(engine, plain_loss, 1) if rank else engine.save_checkpoint(tmp_path)
            with pytest.raises(RankMismatchError, match=r"\(stem.weight\); rank 2 .*\(stem.bias\)"):
                safe_get_full_fp32_param(parameters[rank // 2])

    ranks(3).run(check)


def wider(model):
    model.blocks[1].up = nn.Linear(8, 14)


def tied(model):
    model.blocks[1].norm = model.blocks[0].norm


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (wider, r"rank 0 has blocks.1.up.weight of shape \[13, 8\].*rank 2 has .*\[14, 8\]"),
        (
            lambda model: model.head.requires_grad_(False),
            r"head.weight.*trained.*head.weight.*frozen",
        ),
        (
            lambda model: model.add_module("extra", nn.PReLU()),
            r"nothing where rank 2 has extra.weight",
        ),
        (lambda model: zerocore.mark_local(model.head), r"head.weight.*rank 2 has nothing"),
        (tied, r"blocks.0.norm.weight.*tied to blocks.1.norm.weight"),
    ],
)
def test_different_models(ranks, change, message):
    def check():
        model = Net()
        if dist.get_rank() == 2:
            change(model)
        with pytest.raises(RankMismatchError, match=message):
            zerocore.initialize(model=model, optimizer=sgd, config=config_for(3))

    ranks(3).run(check)


def test_different_configs_and_optimizers(ranks):
    def check():
        rank = dist.get_rank()
        with pytest.raises(RankMismatchError, match=r"rank 0 has \S*stage = 2 .* rank 1 .* = 3"):
            zerocore.initialize(model=Net(), config=config_for(2 + rank))
        with pytest.raises(RankMismatchError, match=r"'lr': 1\b.*'lr': 2\b"):
            optimizer = lambda parameters: torch.optim.SGD(parameters, lr=1 + rank)  # noqa: E731
            zerocore.initialize(model=Net(), optimizer=optimizer, config=config_for(1))

    ranks(2).run(check)


def test_with_an_mpu_a_failure_to_initialize_reaches_every_rank(ranks, tmp_path):
    (tmp_path / "file").touch()
    monitor = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path / "file")}}

    def check():
        mpu, is_last = mpu_of(data=[[0, 2], [1, 3]], model=[[0, 1], [2, 3]]), dist.get_rank() == 3

        def fails(error, message, model=None, optimizer=sgd, config=None):
            with pytest.raises(error, match=message):
                zerocore.initialize(
                    model=model or Net(),
                    optimizer=optimizer,
                    config=config or config_for(2),
                    mpu=mpu,
                )

        fails(RankMismatchError, r"stage = 2 where rank 3 has", config=config_for(2 + is_last))
        fails(RankMismatchError, "rank 1 has .* where rank 3 has", model=Net(depth=2 + is_last))
        fails(ConfigError, "csv_monitor monitor cannot start", config=config_for(2, **monitor))
        fails(UsageError, "on the meta device", model=Net().to("meta") if is_last else None)
        fails(ConfigError, "optimizer is a str", optimizer="Adam" if is_last else sgd)
        with engine_for(Net(), config_for(2), mpu=mpu) as engine:
            train_engine(engine, plain_loss, 1)
            assert engine.was_step_applied()

    ranks(4).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_a_timeout_names_the_late_rank_and_its_last_call(fresh_ranks, same_host):
    def check():
        config = config_for(2, same_host_transport=same_host)
        engine, *_ = zerocore.initialize(model=Net(), optimizer=sgd, config=config)
        engine.backward(plain_loss(engine, 0, 0))
        zerocore.init_distributed(timeout=2)
        if engine.global_rank == 1:
            return time.sleep(5)
        late = r"in step, but rank 1 \(last known call: backward\) did not join within 2 s"
        with pytest.raises(RankLostError, match=late):
            engine.step()
        return None

    fresh_ranks(3).run(check)


def test_the_timeout_holds_for_the_groups_that_move_buffers(fresh_ranks):
    def check():
        communicators = get_communicators()
        communicators.world.barrier("both have started")
        zerocore.init_distributed(timeout=2)
        group = communicators.collectives(communicators.world)
        if dist.get_rank() == 1:
            return time.sleep(4)
        with pytest.raises(RuntimeError, match="2000ms"):
            group.all_reduce(torch.zeros(1, device=group.device)).wait().item()
        return None

    fresh_ranks(2).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_a_dead_rank_is_named(fresh_ranks, same_host):
    def check():
        config = config_for(2, same_host_transport=same_host)
        engine, *_ = zerocore.initialize(model=Net(), optimizer=sgd, config=config)
        train_engine(engine, plain_loss, 1)
        dist.barrier()
        if engine.global_rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RankLostError) as raised:
            train_engine(engine, plain_loss, 1)
        return str(raised.value)

    before = set(os.listdir("/dev/shm"))
    first, _, last = fresh_ranks(3, timeout=200).outcomes(check)
    for message in (first, last):
        assert "in backward, but rank 1 (last known call: step) has exited" in str(message)
    assert not any("zerocore" in name for name in set(os.listdir("/dev/shm")) - before)


def test_a_rank_that_dies_in_the_middle_of_a_replayed_pass_is_named(fresh_ranks):
    def die(*_):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    def check():
        config = config_for(3, same_host_transport=False)
        engine, *_ = zerocore.initialize(model=Net(), optimizer=sgd, config=config)
        train_engine(engine, plain_loss, 4)
        if engine.global_rank == 1:
            engine.module.blocks[0].register_forward_hook(die)
        with pytest.raises(RankLostError) as raised:
            train_engine(engine, plain_loss, 1)
        return str(raised.value)

    first, _, last = fresh_ranks(3, timeout=400).outcomes(check)  # Longer than the pool waits.
    for message in (first, last):
        assert "in forward, but rank 1 (last known call: forward) has exited" in str(message)
