"""The disk itself: its space, its failures, and what is left on it."""

import gc
import os
import random
import re
import resource
import shutil
import signal
import subprocess
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.nvme.disks import BOTH, bytes_held, config_on, failing, open_files
from tests.parity import Net, adamw, engine_for, full_weights, plain_loss, seeded, train_engine
from tests.ranks import logged
from zerocore.accelerator import get_accelerator
from zerocore.errors import CheckpointError, ConfigError, DiskError
from zerocore.zero.disk import file
from zerocore.zero.disk.view import DiskView


@pytest.mark.parametrize("is_direct", [True, False])
def test_views_act_as_memory_does_at_any_offset(tmp_path, is_direct):
    chance, numel = random.Random(0), 9001
    with mock.patch.object(
        file, "_make_direct", file._make_direct if is_direct else lambda _: False
    ):
        pairs = [(DiskView.empty(numel, torch.int16, str(tmp_path)), torch.zeros(numel).short())]
    for step in range(150):
        if step % 30 == 1:  # The space of a dropped one is reused, and must not be a neighbour's.
            pairs = [
                *pairs[-2:],
                (DiskView.empty(numel, torch.int16, str(tmp_path)), pairs[0][1] * 1),
            ]
        if step % 30 < 2:
            pairs[-1][0].copy_(pairs[-1][1])
        start, stop = sorted(chance.choice([0, 2048, chance.randrange(numel), numel]) for _ in "ab")
        part = slice(start, stop, chance.choice([1, 1, 3]))
        edit = chance.choice([torch.Tensor.add_, torch.Tensor.fill_])
        for tensor in chance.choice(pairs):
            edit(tensor[part], step)
    assert all(torch.equal(view, plain) for view, plain in pairs)
    assert open_files(tmp_path)[0].stat().st_size < 6 * 2 * numel


def test_too_little_space_is_said_at_the_start(ranks, tmp_path):
    def check():
        model = torch.nn.Module()
        model.huge = torch.nn.Parameter(torch.zeros(1).expand(2**44))
        with pytest.raises(DiskError, match=r"needs 196608.00 GiB in .* 2 rank.* GiB are free"):
            zerocore.initialize(
                model=model, optimizer=adamw, config=config_on(tmp_path, 2, "nvme", "none")
            )

    ranks(2).run(check)


@contextmanager
def files_limited_to(nbytes):
    """On rank 1, whose disk then refuses more as a full one does."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    if dist.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_space_that_runs_out_on_one_rank_stops_all_at_the_start(ranks, tmp_path):
    def check():
        config, said = config_on(tmp_path, *BOTH), r"on rank 1: .* cannot be reserved .* are free"
        with files_limited_to(2**14):
            with pytest.raises(DiskError, match=said), zerocore.zero.Init(config=config):
                Net()
            with pytest.raises(DiskError, match=said):
                zerocore.initialize(model=Net(), optimizer=adamw, config=config)
        gc.collect()

    ranks(2).run(check)


def test_a_save_without_room_for_its_copy_is_made_in_the_foreground(ranks, tmp_path):
    def check():
        config = config_on(disk := tmp_path / "disk", *BOTH)
        with engine_for(seeded(Net), config, adamw) as engine, logged() as messages:
            train_engine(engine, plain_loss, 1)
            weights = full_weights(engine.module)
            with files_limited_to(open_files(disk)[0].stat().st_size):
                assert engine.save_checkpoint(tmp_path / "saves", async_save=True).done()
            train_engine(engine, plain_loss, 1)
            engine.load_checkpoint(tmp_path / "saves")
            torch.testing.assert_close(full_weights(engine.module), weights, rtol=0, atol=0)
        return "".join(messages)

    assert "not in the background" in ranks(2).run(check)[1]


def test_a_folder_is_needed_that_takes_files(ranks, tmp_path):
    (blocker := tmp_path / "file").touch()

    def check():
        config = config_on(blocker / "x" if dist.get_rank() else tmp_path / "new/x", *BOTH)
        with pytest.raises(DiskError, match="on rank 1: No file can be made in nvme_path"):
            zerocore.initialize(model=Net(), optimizer=adamw, config=config)
        del config["zero_optimization"]["offload_param"]["nvme_path"]
        with pytest.raises(ConfigError, match=r"offload_param\.nvme_path"):
            zerocore.initialize(model=Net(), optimizer=adamw, config=config)
        with pytest.raises(ConfigError, match="needs a folder"):
            zerocore.zero.Init(remote_device="nvme")

    ranks(2).run(check)


@pytest.mark.parametrize(
    ("layout", "kind", "phase", "call", "after"),
    [
        (BOTH, "AdamW", "forward", "preadv", 1),
        (BOTH, "AdamW", "backward", "preadv", 1),
        (BOTH, "AdamW", "backward", "pwritev", 1),
        ((2, "nvme", "none"), "AdamW", "step", "preadv", 0),
        ((2, "nvme", "none"), "AdamW", "step", "pwritev", 5),
        ((3, "nvme", "none"), "Muon", "step", "pwritev", 2),
        ((3, "none", "nvme"), "AdamW", "step", "pwritev", 0),
    ],
    ids=str,
)
def test_a_disk_error_raises_on_all_ranks(ranks, tmp_path, layout, kind, phase, call, after):
    def check():
        config = config_on(tmp_path / "disk", *layout, optimizer={"type": kind})
        with engine_for(seeded(lambda: Net(1)), config, None) as engine:
            train_engine(engine, plain_loss, 2)

            def during(name):
                return failing(call, 1 if name == phase else None, after)

            with pytest.raises(DiskError, match=r"rank 1.*Input/output error.*last checkpoint"):
                with during("forward"):
                    loss = plain_loss(engine, 0, 0)
                assert phase != "forward"
                with during("backward"):
                    engine.backward(loss)
                    file.finish_writes()
                with during("step"):
                    engine.step()
                    file.finish_writes()
                assert layout[1] == "none"  # Then the weights were written behind the step.
                plain_loss(engine, 0, 0)
            # The disk answers again, but what it holds is not to be trusted.
            with pytest.raises(CheckpointError, match="Input/output error"):
                engine.save_checkpoint(tmp_path / "saves")
            with pytest.raises(DiskError, match="Input/output error"):
                train_engine(engine, plain_loss, 1)

    ranks(2).run(check)


def test_two_jobs_share_a_path_and_a_kill_leaves_nothing(ranks, fresh_ranks, tmp_path):
    def start():
        config = config_on(tmp_path, *BOTH)
        engine = zerocore.initialize(model=seeded(Net), optimizer=adamw, config=config)[0]
        zerocore.kept_by_test = engine  # Until the next job on this rank.
        return train_engine(engine, plain_loss, 1), os.getpid(), bytes_held(tmp_path)

    def go_on():
        engine = vars(zerocore).pop("kept_by_test")
        losses = train_engine(engine, plain_loss, 2, first_step=1)
        engine.destroy()
        del engine
        gc.collect()
        return losses, bytes_held(tmp_path)

    survivor, victim = ranks(1), fresh_ranks(1)
    alone = survivor.run(start)[0][0], survivor.run(go_on)[0]
    (first, _, held), (second, pid, _) = survivor.run(start)[0], victim.run(start)[0]
    assert held and first == second == alone[0] and not list(tmp_path.iterdir())
    os.kill(pid, signal.SIGKILL)
    victim.processes[0].join()
    assert survivor.run(go_on)[0] == alone[1] == (alone[1][0], 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(get_accelerator().name != "cpu", reason="It measures the resident set.")
def test_memory_stays_far_below_the_state(fresh_ranks, tmp_path):
    """benchmarks/nvme.py does this with 200M parameters."""

    def job(depth):
        config = config_on(tmp_path / "disk", *BOTH)
        config["zero_optimization"] |= {"sub_group_size": 10**9, "reduce_bucket_size": 10**9}
        with zerocore.zero.Init(config=config):
            model = torch.nn.Sequential(*(torch.nn.Linear(640, 640) for _ in range(depth)))
        with engine_for(model, config, adamw) as engine:
            for _ in range(2):
                engine.backward(engine(torch.ones(1, 640)).sum())
                engine.step()
            engine.save_checkpoint(tmp_path / f"saves{depth}", async_save=True).wait()
            engine.load_checkpoint(tmp_path / f"saves{depth}")
            link = f"/proc/{os.getpid()}/fd/{open_files(tmp_path / 'disk')[0].name}"
            cached = subprocess.check_output(["fincore", "-bno", "RES", link], text=True)
            return bytes_held(tmp_path / "disk"), int(cached)

    def measure():
        job(1)  # Which loads all the code.
        before = psutil.Process().memory_info().rss
        get_accelerator().reset_peak_memory_stats()
        return *job(48), get_accelerator().max_memory_allocated() - before

    for held, cached, rise in fresh_ranks(2).run(measure):
        assert held >= 48 * 640 * 640 * 16 / 2  # 157 MB.
        # Three tiles of four buffers, the writes that may wait, and a few layers: 52 MB.
        assert rise < 3 * 4 * 2**21 + file.MOST_UNWRITTEN + 6 * 4 * 640 * 640
        assert cached == 0 or re.search("tmpfs", subprocess.getoutput(f"stat -fc %T {tmp_path}"))
    shutil.rmtree(tmp_path)
