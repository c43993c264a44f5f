"""Saving from a signal handler, or after KeyboardInterrupt, wherever the ranks are."""

import contextlib
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parity import Net, adamw, config_for, engine_for, seed, seeded
from zerocore import interrupts
from zerocore.errors import CheckpointError
from zerocore.utils import safe_get_full_fp32_param

UPDATES = 12


def noisy_net():
    return nn.Sequential(nn.Dropout(0.2), Net())


@contextlib.contextmanager
def job(stage, same_host=False):
    data = list(torch.randn(40, 8, generator=torch.Generator().manual_seed(1), device="cpu"))
    settings = config_for(stage, gas=2, same_host_transport=same_host)
    with engine_for(seeded(noisy_net), settings, adamw, training_data=data) as engine:
        yield engine


def train(engine, load=lambda: None, until=UPDATES):
    while engine.global_steps < until:
        for inputs in engine.training_dataloader:
            load()
            engine.backward(engine(inputs.to(engine.device)).square().mean())
            engine.step()
            if engine.global_steps == until:
                break


def weights(engine):
    return [safe_get_full_fp32_param(each).tolist() for each in engine.parameters()]


def check_resumes(folder, stage, same_host=False):
    """The update that was saved. Training on from it gives the unbroken run's bits."""
    with job(stage, same_host) as engine:
        seed(5)
        engine.load_checkpoint(folder)
        saved = engine.global_steps
        assert engine.micro_steps == 2 * saved
        train(engine, until=saved + 3)
        resumed = weights(engine)
    with job(stage, same_host) as engine:
        train(engine, until=saved + 3)
        assert resumed == weights(engine)
    return saved


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def saving_on(number, engine, folder):
    def save_and_exit(*_):
        engine.save_checkpoint(folder)
        raise SystemExit

    return handling(number, save_and_exit)


@pytest.mark.parametrize("case", range(16))
def test_a_signal_at_a_random_moment_saves_an_update(ranks, tmp_path, case):
    stage, same_host = case % 4, case % 8 < 4
    # Without patience, the handlers run where the signals find the ranks.
    patience = 60.0 if case < 4 else 0.0
    number = signal.SIGINT if case % 3 == 2 else signal.SIGTERM

    def work():
        generator = random.Random(10 * case + dist.get_rank())
        timer = threading.Timer(generator.uniform(0, 0.15), os.kill, (os.getpid(), number))

        def load():
            if engine.micro_steps == 3:
                timer.start()
            time.sleep(generator.uniform(0, 0.004))
            if patience:  # A rank that saved before this would leave its peers in it.
                dist.all_reduce(torch.zeros(1))

        with job(stage, same_host) as engine, contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(interrupts, "PATIENCE_SECONDS", patience))
            stack.enter_context(saving_on(signal.SIGTERM, engine, tmp_path))
            stack.enter_context(handling(signal.SIGINT, signal.default_int_handler))
            try:
                train(engine, load, until=10**6)
            except KeyboardInterrupt:
                engine.save_checkpoint(tmp_path)
            except SystemExit:
                pass
            completed = engine.global_steps
        assert check_resumes(tmp_path, stage, same_host) == completed

    ranks(2 + case % 2).run(work)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rank_that_waits_for_data_does_not_wait_for_the_update(ranks, tmp_path, stage):
    def work():
        def load():
            if engine.micro_steps == 5:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(100 * (dist.get_rank() == 0))

        with (
            job(stage) as engine,
            saving_on(signal.SIGTERM, engine, tmp_path),
            mock.patch.object(interrupts, "PATIENCE_SECONDS", 0.3),
            pytest.raises(SystemExit),
        ):
            train(engine, load)
        assert check_resumes(tmp_path, stage) == 2

    ranks(2).run(work)


def test_an_interrupt_inside_backward_saves_the_update_before(ranks, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def work():
        def load():
            if engine.micro_steps == 9 and dist.get_rank() == 0:
                interrupt()
            if engine.micro_steps == 9:
                engine.module[1].stem.bias.register_hook(interrupt)

        with job(3) as engine:
            try:
                train(engine, load)
            except KeyboardInterrupt:
                engine.save_checkpoint(tmp_path)
        assert check_resumes(tmp_path, 3) == 4

    ranks(2).run(work)


def test_a_handler_that_returns_leaves_the_run_as_it_was(ranks, tmp_path):
    def work():
        def load():
            if engine.micro_steps == 4 + dist.get_rank():
                os.kill(os.getpid(), signal.SIGUSR1)
                os.kill(os.getpid(), signal.SIGUSR1)

        def save(*_):
            saves.append(engine.global_steps)
            engine.save_checkpoint(tmp_path)

        saves = []
        with handling(signal.SIGUSR1, save):
            with job(2) as engine:
                train(engine, load)
                found = weights(engine)
            assert signal.getsignal(signal.SIGUSR1) is save
        with job(2) as engine:
            train(engine)
            assert found == weights(engine)
        assert saves == [3]

    ranks(2).run(work)


def test_a_second_ctrl_c_acts_at_once_and_half_an_update_is_not_saved(ranks, tmp_path):
    def press_twice(*_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.6)

    def work():
        with handling(signal.SIGINT, signal.default_int_handler), job(1) as engine:
            engine.optimizer.register_step_pre_hook(press_twice)
            with pytest.raises(KeyboardInterrupt):
                train(engine)
            with pytest.raises(CheckpointError, match="cut an update short"):
                engine.save_checkpoint(tmp_path)

    ranks(2).run(work)
