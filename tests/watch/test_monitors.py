import csv
import os
import shutil
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import zerocore
from tests.parity import Net, config_for, engine_for, plain_loss, seeded, train_engine
from tests.ranks import logged
from zerocore.errors import ConfigError


def train(steps=3, **sections):
    with engine_for(seeded(Net), config_for(2, **sections)) as engine:
        return train_engine(engine, plain_loss, steps)


def mean_losses(results):
    return pytest.approx([(a + b) / 2 for a, b in zip(results[0][0], results[1][0], strict=True)])


def section(folder):
    return {"enabled": True, "output_path": str(folder), "job_name": "run"}


def read_csv(folder, name):
    with (folder / "run" / f"Train_Samples_{name}.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file)]


def test_csv_has_every_step_and_a_second_run_appends(ranks, tmp_path):
    results = ranks(2).run(train, csv_monitor=section(tmp_path), wall_clock_breakdown=True)
    samples, losses = zip(*read_csv(tmp_path, "train_loss"), strict=True)
    assert samples == (8, 16, 24)
    assert list(losses) == mean_losses(results)
    assert [norm for _, norm in read_csv(tmp_path, "grad_norm")] == pytest.approx(results[0][1])
    assert [n for n, time in read_csv(tmp_path, "elapsed_time_ms_step") if time > 0] == [8, 16, 24]

    ranks(2).run(train, 1, csv_monitor=section(tmp_path))
    assert read_csv(tmp_path, "lr") == [(8, 0.05), (16, 0.05), (24, 0.05), (8, 0.05)]


def test_a_monitor_may_be_on_for_the_first_rank_alone(ranks, tmp_path):
    def run():
        return train(csv_monitor=section(tmp_path) | {"enabled": dist.get_rank() == 0})

    results = ranks(2).run(run)
    assert [loss for _, loss in read_csv(tmp_path, "train_loss")] == mean_losses(results)


def test_tensorboard_reads_what_was_written(ranks, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    results = ranks(2).run(train, tensorboard=section(tmp_path))
    assert len(list((tmp_path / "run").iterdir())) == 1
    reader = events.EventAccumulator(str(tmp_path / "run")).Reload()
    points = reader.Scalars("Train/Samples/train_loss")
    assert [point.step for point in points] == [8, 16, 24]
    assert [point.value for point in points] == mean_losses(results)


def test_wandb_gets_a_run_of_its_own_or_joins_the_scripts(fresh_ranks, tmp_path):
    pytest.importorskip("wandb")
    settings = {"wandb": {"enabled": True, "project": "tiny", "group": "pair"}}

    def run():
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        os.environ.update({f"WANDB_{k}DIR": str(tmp_path) for k in ("", "CACHE_", "CONFIG_")})
        if dist.get_rank() != 0:
            train(**settings)
            return train(**settings)
        import wandb

        with engine_for(seeded(Net), config_for(2, **settings)) as engine:
            train_engine(engine, plain_loss, 3)
            assert (wandb.run.project, wandb.run.group) == ("tiny", "pair")
            assert wandb.run.summary["Train/samples"] == 24
        assert wandb.run is None

        with wandb.init(project="the-scripts") as own:
            losses, _ = train(**settings)
            assert wandb.run is own
            recorded = own.summary["Train/Samples/train_loss"]
        wandb.teardown()
        return losses, recorded

    (losses, recorded), (other_losses, _) = fresh_ranks(2).run(run)
    assert recorded == pytest.approx((losses[-1] + other_losses[-1]) / 2)


def test_a_monitor_that_cannot_start_stops_every_rank(ranks, tmp_path):
    (tmp_path / "file").touch()

    def run():
        with pytest.raises(ConfigError, match=r"csv_monitor monitor cannot start.*file/run"):
            train(csv_monitor=section(tmp_path / "file"))
        with (
            mock.patch.dict(sys.modules, wandb=None),
            pytest.raises(ConfigError, match=r"pip install 'zerocore\[wandb\]'"),
        ):
            train(wandb={"enabled": True})

    ranks(2).run(run)


def test_training_outlives_a_monitor_that_fails(ranks, tmp_path):
    def run():
        config = config_for(2, csv_monitor=section(tmp_path))
        with engine_for(seeded(Net), config) as engine, logged() as warnings:
            if dist.get_rank() == 0:
                shutil.rmtree(tmp_path / "run")
            train_engine(engine, plain_loss, 3)
        return engine.global_steps, warnings

    (steps, (warning,)), other = ranks(2).run(run)
    assert "csv_monitor monitor failed" in warning
    assert (steps, other) == (3, (3, []))


def test_an_engine_that_only_evaluates_opens_no_monitor(ranks, tmp_path):
    def run():
        config = config_for(0, csv_monitor=section(tmp_path))
        zerocore.initialize(model=Net(), config=config)[0].destroy()

    ranks(2).run(run)
    assert list(tmp_path.iterdir()) == []
