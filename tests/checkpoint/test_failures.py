"""Whenever a save stops, the old checkpoint or the new one is there, whole."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.checkpoint import file_faults
from tests.checkpoint.runs import assert_same, files_in, started, state_of, train
from tests.parity import config_for
from tests.ranks import RankFailure, logged
from zerocore.checkpoint import folder
from zerocore.errors import CheckpointError, RankLostError


def small_engine(**config):
    return started(config_for(2, **config), make_model=lambda: nn.Linear(8, 4, bias=False))


def two_versions(engine, root):
    """Save one state under the tag "old", move on to another, and return both by their step."""
    states = {}
    for step in (1, 2):
        train(engine, 1)
        states[step] = state_of(engine)
        if step == 1:
            engine.save_checkpoint(root, "old")
    return states


def loaded_step(engine, root, states):
    engine.load_checkpoint(root)
    assert_same(state_of(engine), states[engine.global_steps])
    return engine.global_steps


def assert_tidy(root):
    """Only published generations are left, with nothing but data in them."""
    for tag in {path.parent for path in root.glob("*/*")}:
        (generation,) = tag.glob("generation-*")
        assert (tag / "manifest.json").exists()
        assert {path.suffix for path in generation.iterdir()} <= {".safetensors", ".json"}


def on_rank_0(function, *arguments, **keywords):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments, **keywords)
    dist.barrier()


@pytest.mark.parametrize(("tag", "victim"), [("old", 0), ("new", 0), ("old", 1)])
def test_a_failure_at_each_file_operation(ranks, tmp_path, tag, victim):
    def run():
        raised = []
        with small_engine() as engine, logged():
            states = two_versions(engine, tmp_path / "start")
            for number in itertools.count():
                root, fired = tmp_path / str(number), []

                def fail(fired=fired):
                    fired.append(True)
                    file_faults.full_disk()

                on_rank_0(shutil.copytree, tmp_path / "start", root)
                try:
                    with file_faults.at(number if dist.get_rank() == victim else -1, fail):
                        engine.save_checkpoint(root, tag, keep_last=1)
                except CheckpointError as error:
                    assert f"rank {victim}: OSError: [Errno 28]" in str(error)
                    assert files_in(root) == files_in(tmp_path / "start")
                    raised.append(number)
                assert loaded_step(engine, root, states) == (1 if number in raised else 2)
                if number in raised:
                    train(engine, 1)
                if not any(
                    engine.train_state.mesh.control("test").all_gather_object(fired).values()
                ):
                    break
        return raised

    first, second = ranks(2).run(run)
    assert first == second
    assert len(first) >= (8 if victim else 25)


@pytest.mark.parametrize(("tag", "node_local"), [("old", False), ("new", False), ("old", True)])
def test_a_kill_at_each_file_operation(ranks, tmp_path, tag, node_local):
    """A kill leaves the folder as it is at that moment, so each moment's folder is copied."""
    live = tmp_path / "live"

    def photograph(number):
        with contextlib.suppress(shutil.Error):  # The other rank has renamed a file meanwhile.
            shutil.copytree(live, tmp_path / "draft" / f"{dist.get_rank()}-{number}")
            os.rename(
                tmp_path / "draft" / f"{dist.get_rank()}-{number}",
                tmp_path / f"at-{dist.get_rank()}-{number}",
            )

    def run():
        node, steps = f"node{dist.get_rank() * node_local}", []
        with small_engine(checkpoint={"use_node_local_storage": node_local}) as engine:
            states = two_versions(engine, live / node)
            # Rank 1 watches where it is a keeper, to catch the moments when it is behind.
            is_watching = dist.get_rank() == node_local
            with file_faults.before_each_file_operation(photograph if is_watching else id):
                engine.save_checkpoint(live / node, tag, keep_last=1)
            dist.barrier()
            for moment in sorted(tmp_path.glob("at-*"), key=lambda p: int(p.name.split("-")[2])):
                steps.append(loaded_step(engine, moment / node, states))
                engine.save_checkpoint(moment / node, "old")
                assert_tidy(moment / node)
        return steps

    steps = ranks(2).run(run)[0]
    assert steps == sorted(steps) and steps.count(1) > 20 and steps.count(2) > 3


@pytest.mark.parametrize(("victim", "moment"), [(1, "fsync"), (0, "replace"), (0, "rmdir")])
def test_a_real_kill(ranks, fresh_ranks, tmp_path, victim, moment):
    def save_and_die():
        with small_engine() as engine:
            two_versions(engine, tmp_path)
            if dist.get_rank() == victim:
                setattr(os, moment, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
            with pytest.raises(RankLostError, match=f"rank {victim}"):
                engine.save_checkpoint(tmp_path, "old")

    def resume():
        with small_engine() as engine:
            step = loaded_step(engine, tmp_path, two_versions(engine, tmp_path.parent / moment))
            engine.save_checkpoint(tmp_path, "next")
            return step

    outcomes = fresh_ranks(2).outcomes(save_and_die)
    assert isinstance(outcomes[victim], RankFailure) and outcomes[1 - victim] is None
    assert len(list(tmp_path.glob("old/generation-*"))) == 2
    assert ranks(2).run(resume)[0] == (2 if moment == "rmdir" else 1)
    assert_tidy(tmp_path)


def test_a_disk_that_really_takes_no_more(ranks, tmp_path):
    def run():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with small_engine() as engine:
            states = two_versions(engine, tmp_path)
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (2000, limits[1]) if dist.get_rank() else limits
            )
            try:
                with pytest.raises(CheckpointError, match=r"too large: .*rank00001-000"):
                    engine.save_checkpoint(tmp_path, "old")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert loaded_step(engine, tmp_path, states) == 1

    ranks(2).run(run)
    assert_tidy(tmp_path)


def test_all_is_synced_before_it_is_published(ranks, tmp_path):
    def run():
        synced, published = set(), []
        fsync, replace = os.fsync, os.replace

        def checked_replace(draft, path):
            generation = draft.parents[1]
            needed = [draft, generation, generation.parent, *generation.glob("*.safetensors")]
            assert {each.stat().st_ino for each in needed} <= synced
            published.append(path.name)
            replace(draft, path)

        with small_engine() as engine, pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
            patch.setattr(os, "replace", checked_replace)
            engine.save_checkpoint(tmp_path)
        return published

    assert ranks(1).run(run) == [["manifest.json", "zero_to_fp32.py", "latest"]]


def test_keep_last_prunes_by_the_order_of_saving(ranks, tmp_path):
    (tmp_path / "notes").mkdir()

    def run():
        with small_engine() as engine:
            for tag in ("9", "10", "b", "9", "a"):
                engine.save_checkpoint(tmp_path, tag, keep_last=3)
            kept = sorted(path.name for path in tmp_path.iterdir() if path.is_dir())
            dist.barrier()
            (tmp_path / "b" / "mine.txt").touch()
            engine.save_checkpoint(tmp_path, "c", save_latest=False, keep_last=1)
            return kept

    assert ranks(2).run(run)[0] == ["9", "a", "b", "notes"]
    assert sorted(path.parent.name for path in tmp_path.glob("*/manifest.json")) == ["a", "c"]
    assert files_in(tmp_path / "b") == ["mine.txt"]


def test_a_save_does_not_sweep_another_that_is_running(tmp_path):
    generation = tmp_path / "other" / "generation-00000001-0123abcd"
    with folder.writing(generation):
        folder.sweep(tmp_path, keep=())
        assert generation.exists()
    folder.sweep(tmp_path, keep=())
    assert not generation.parent.exists()


@contextlib.contextmanager
def stalled_disk(then=lambda: None):
    """In this block background threads wait in `fsync`. After it they call `then`."""
    gate, fsync = threading.Event(), os.fsync

    def stalled(descriptor):
        if threading.current_thread() is not threading.main_thread():
            gate.wait()
            then()
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", stalled)
        try:
            yield gate.set
        finally:
            gate.set()


@pytest.mark.parametrize("same_host", [True, False])
def test_a_background_save_holds_the_state_at_its_call(ranks, tmp_path, same_host):
    def run():
        with started(config_for(3, same_host_transport=same_host)) as engine:
            train(engine, 2)
            expected, client_state = state_of(engine), {"seen": torch.zeros(2)}
            with stalled_disk():
                handle = engine.save_checkpoint(tmp_path, None, client_state, async_save=True)
                client_state["seen"] += 1
                losses = train(engine, 3)
                assert not handle.done() and not (tmp_path / "latest").exists()
                dist.barrier()
            if dist.get_rank() == 0:  # Waiting takes no other rank's call.
                handle.wait()
                assert (tmp_path / "latest").read_text() == "global_step2"
            assert not engine.load_checkpoint(tmp_path)[1]["seen"].any()
            assert_same(state_of(engine), expected)
            assert train(engine, 3) == losses

    ranks(2).run(run)


@pytest.mark.parametrize("surfaces_at", ["wait", "step", "save", "destroy"])
def test_a_background_failure_is_raised_once_on_all_ranks(ranks, tmp_path, surfaces_at):
    def run():
        with small_engine() as engine:
            states = two_versions(engine, tmp_path)
            with stalled_disk(file_faults.full_disk if dist.get_rank() else lambda: None) as go:
                handle = engine.save_checkpoint(tmp_path, "old", async_save=True)
                go()
                while not handle.done():
                    os.sched_yield()
            calls = {
                "wait": handle.wait,
                "step": lambda: train(engine, 1),
                "save": lambda: engine.save_checkpoint(tmp_path),
                "destroy": engine.destroy,
            }
            with pytest.raises(CheckpointError, match=r"background.*rank 1.*No space left"):
                calls[surfaces_at]()
            if surfaces_at != "destroy":
                train(engine, 1)
                assert loaded_step(engine, tmp_path, states) == 1

    ranks(2).run(run)
    assert_tidy(tmp_path)


def test_exit_waits_for_a_background_save(ranks, fresh_ranks, tmp_path):
    def save_and_end():
        engine = small_engine().__enter__()
        fsync = os.fsync
        os.fsync = lambda descriptor: (threading.main_thread().join(), fsync(descriptor))
        engine.save_checkpoint(tmp_path, "last", async_save=True)
        dist.destroy_process_group()

    pool = fresh_ranks(2)
    pool.run(save_and_end)
    assert not (tmp_path / "latest").exists()
    for connection in pool._connections:  # Which ends the ranks' main threads.
        connection.close()
    for process in pool.processes:
        process.join()
    assert (tmp_path / "latest").read_text() == "last"
    assert_tidy(tmp_path)
