"""Saves beside other writers and other people's files, and on the mounts of object stores."""

import os
import shutil
import time

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.mounts import DISK, NO_DELETE, NO_OVERWRITE, OBJECT_STORE, mounted
from tests.checkpoint.runs import assert_same, files_in, loaded_state, save_trained, started
from tests.checkpoint.test_failures import assert_tidy, small_engine
from tests.parity import config_for
from tests.ranks import logged
from zerocore.checkpoint import cleanup, export, ownership
from zerocore.errors import CheckpointError

GENERATION = "generation-00000001-0123abcd"


def tags_in(root):
    return sorted(path.parent.name for path in root.glob("*/manifest.json"))


def save_tags(root, *tags, **arguments):
    with small_engine() as engine:
        for tag in tags:
            engine.save_checkpoint(root, tag, **arguments)


@pytest.mark.parametrize("mount", [OBJECT_STORE, NO_OVERWRITE, NO_DELETE])
def test_saving_loading_and_exporting_on_an_object_store(ranks, tmp_path, mount):
    root, out = tmp_path / "run", tmp_path / "out"

    def run():
        with mounted(tmp_path, mount), logged() as warnings:
            with pytest.raises(OSError, match="not implemented"):
                os.replace(tmp_path / "a", tmp_path / "b")
            for steps, tag in enumerate(["v1", "v2", "v2"], 1):
                expected = save_trained(root, steps=steps, tag=tag, keep_last=1)
            assert_same(loaded_state(root), expected)
            with started(config_for(2)) as engine:
                engine.load_checkpoint(root)
                engine.save_checkpoint(root, "v3", async_save=True, keep_last=1).wait()
                engine.save_16bit_model(out)
            if dist.get_rank() == 0:
                export.convert_zero_checkpoint_to_fp32_state_dict(root, out)
        return expected, warnings

    expected, warnings = ranks(2).run(run)[0]
    assert (root / "latest").read_text() == "v3"
    assert_same(torch.load(out / "pytorch_model.bin")["gain"], expected["gain", "master"])
    if mount == NO_DELETE:
        assert "Old files remain" in warnings[0]
    else:
        assert (tags_in(root), os.listdir(out), warnings) == (["v3"], ["pytorch_model.bin"], [])
        assert_tidy(root)


def test_a_mount_that_neither_overwrites_nor_deletes_says_so(ranks, tmp_path):
    def run():
        with mounted(tmp_path, (*NO_OVERWRITE, "delete")), logged():
            expected = save_trained(tmp_path, steps=1)
            with pytest.raises(CheckpointError, match="neither overwritten nor deleted"):
                save_trained(tmp_path, steps=2)
            assert_same(loaded_state(tmp_path), expected)

    ranks(1).run(run)


def test_keep_last_prunes_its_own_series_by_the_order_of_saving(ranks, tmp_path):
    ranks(2).run(save_tags, tmp_path, "best", "epoch1", "step9-final")
    ranks(2).run(save_tags, tmp_path, "step9", "step10", "step2", "step9", "step1", keep_last=3)
    assert tags_in(tmp_path) == ["best", "epoch1", "step1", "step2", "step9", "step9-final"]
    (tmp_path / "step2" / "mine.txt").touch()
    ranks(2).run(save_tags, tmp_path, "step3", save_latest=False, keep_last=1)
    assert tags_in(tmp_path) == ["best", "epoch1", "step1", "step3", "step9-final"]
    assert files_in(tmp_path / "step2") == ["mine.txt"]
    assert not (tmp_path / "step9").exists()


def test_a_tag_that_is_being_copied_in_is_left_alone(ranks, tmp_path):
    source, root = tmp_path / "source", tmp_path / "root"
    ranks(1).run(save_tags, source, "v1", "v2")
    ranks(1).run(save_tags, root, "v2")
    for tag in ("v1", "v2"):  # One is new here, and one is to replace another.
        ignore = shutil.ignore_patterns("manifest.json")
        shutil.copytree(source / tag, root / tag, ignore=ignore, dirs_exist_ok=True)
    before = files_in(root)
    ranks(1).run(save_tags, root, "v3")
    assert set(files_in(root)) > set(before)


def test_the_copy_of_a_tag_neither_goes_with_it_nor_holds_it(ranks, tmp_path):
    ranks(1).run(save_tags, tmp_path, "last")
    shutil.copytree(tmp_path / "last", tmp_path / "best")
    before = files_in(tmp_path / "best")
    ranks(1).run(save_tags, tmp_path, "last")
    assert files_in(tmp_path / "best") == before
    assert_tidy(tmp_path)


@pytest.mark.parametrize("mount", [DISK, OBJECT_STORE])
def test_a_save_leaves_another_jobs_running_save_alone(ranks, tmp_path, mount):
    def other_job():
        with mounted(tmp_path, mount):
            save_tags(tmp_path, "v2", keep_last=1)

    data = tmp_path / "v1" / GENERATION / "rank00000-000.safetensors"
    with cleanup.claimed(data.parent):
        data.parent.mkdir(parents=True)
        data.touch()
        ranks(1).run(other_job)
        cleanup.sweep(tmp_path / "v1")  # As from another thread.
        assert data.exists()
    cleanup.sweep(tmp_path / "v2")
    assert not (tmp_path / "v1").exists()


def test_what_another_host_left_goes_once_it_is_idle_or_its_tag_is_saved(ranks, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ownership, "_machine", lambda: "0" * 16)
        for tag in ("again", "idle", "working"):
            with cleanup.claimed(tmp_path / tag / GENERATION):
                (tmp_path / tag / GENERATION).mkdir(parents=True)
                (tmp_path / tag / GENERATION / "rank00000-000.safetensors").touch()
    for path in [*tmp_path.glob(".*"), *tmp_path.glob("idle/*/*")]:
        os.utime(path, (time.time() - 4000,) * 2)
    ranks(1).run(save_tags, tmp_path, "again")
    assert [path.parent.name for path in tmp_path.glob(f"*/{GENERATION}")] == ["working"]


@pytest.mark.parametrize("stage", [0, 3])
def test_a_folder_for_each_rank_loads_once_merged(ranks, tmp_path, stage):
    def run():
        own = tmp_path / f"rank{dist.get_rank()}"
        with logged():
            for steps in (1, 2):
                expected = save_trained(own, config_for(stage), steps, keep_last=1)
        with pytest.raises(CheckpointError, match="copy all of those into one"):
            loaded_state(own)
        return expected

    def data_bytes(pattern):
        return sum(path.stat().st_size for path in tmp_path.glob(f"{pattern}/**/*.safetensors"))

    expected = ranks(3).run(run)[0]
    ranks(3).run(save_trained, tmp_path / "shared", config_for(stage), 2)
    assert data_bytes("rank*") == data_bytes("shared")
    for rank in range(3):
        shutil.copytree(tmp_path / f"rank{rank}", tmp_path / "merged", dirs_exist_ok=True)
    assert_same(ranks(2).run(loaded_state, tmp_path / "merged")[0], expected)
