"""Whenever a save stops, the old checkpoint or the new one is there, whole."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.checkpoint import file_faults
from tests.checkpoint.mounts import DISK, NO_OVERWRITE, OBJECT_STORE, mounted
from tests.checkpoint.runs import assert_same, files_in, started, state_of, train
from tests.parity import config_for
from tests.ranks import RankFailure, logged
from zerocore.errors import CheckpointError, RankLostError


def small_engine(**config):
    return started(config_for(2, **config), make_model=lambda: nn.Linear(8, 4, bias=False))


def two_versions(engine, root):
    """Save one state under the tag "v1", move on to another, and return both by their step."""
    states = {}
    for step in (1, 2):
        train(engine, 1)
        states[step] = state_of(engine)
        if step == 1:
            engine.save_checkpoint(root, "v1")
    return states


def loaded_step(engine, root, states):
    engine.load_checkpoint(root)
    assert_same(state_of(engine), states[engine.global_steps])
    return engine.global_steps


def assert_tidy(root):
    """Only published generations are left, with nothing but data in them."""
    assert not list(root.rglob(".*"))
    for tag in {path.parent for path in root.glob("*/*")}:
        (generation,) = tag.glob("generation-*")
        assert (tag / "manifest.json").exists()
        assert {path.suffix for path in generation.iterdir()} <= {".safetensors", ".json"}


def on_rank_0(function, *arguments, **keywords):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments, **keywords)
    dist.barrier()


@pytest.mark.parametrize(
    ("tag", "victim", "mount"),
    [("v1", 0, DISK), ("v2", 0, DISK), ("v1", 1, DISK), ("v1", 0, NO_OVERWRITE)],
)
def test_a_failure_at_each_file_operation(ranks, tmp_path, tag, victim, mount):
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
                    with (
                        mounted(root, mount),
                        file_faults.at(number if dist.get_rank() == victim else -1, fail),
                    ):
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


@pytest.mark.parametrize(
    ("tag", "node_local", "mount"),
    [
        ("v1", False, DISK),
        ("v2", False, DISK),
        ("v1", True, DISK),
        ("v1", False, OBJECT_STORE),
        ("v2", False, NO_OVERWRITE),
    ],
)
def test_a_kill_at_each_file_operation(ranks, tmp_path, tag, node_local, mount):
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
            with (
                mounted(live, mount),
                file_faults.before_each_file_operation(photograph if is_watching else id),
            ):
                engine.save_checkpoint(live / node, tag, keep_last=1)
            dist.barrier()
            for moment in sorted(tmp_path.glob("at-*"), key=lambda p: int(p.name.split("-")[2])):
                steps.append(loaded_step(engine, moment / node, states))
                with mounted(moment, mount):
                    engine.save_checkpoint(moment / node, "v1")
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
                engine.save_checkpoint(tmp_path, "v1")

    def resume():
        with small_engine() as engine:
            step = loaded_step(engine, tmp_path, two_versions(engine, tmp_path.parent / moment))
            engine.save_checkpoint(tmp_path, "next")
            return step

    outcomes = fresh_ranks(2).outcomes(save_and_die)
    assert isinstance(outcomes[victim], RankFailure) and outcomes[1 - victim] is None
    assert len(list(tmp_path.glob("v1/generation-*"))) == 2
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
                    engine.save_checkpoint(tmp_path, "v1")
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
                handle = engine.save_checkpoint(tmp_path, "v1", async_save=True)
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


SAVE_AND_END = """
import atexit, multiprocessing, os, sys, threading, torch, zerocore
from zerocore.errors import CheckpointError

def full_disk(descriptor):
    if ending == "at once":
        threading.main_thread().join()
    raise OSError(28, "No space left on device")

def main():
    config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}}
    engine, *_ = zerocore.initialize(model=torch.nn.Linear(2, 2), config=config)
    os.fsync = full_disk
    handle = engine.save_checkpoint("saved", async_save=True)
    while ending != "at once" and not handle.done():
        os.sched_yield()
    if ending == "after catching it":
        try:
            handle.wait()
        except CheckpointError:
            pass

ending, is_forked = sys.argv[1], sys.argv[2] == "True"
log = open("log", "w")
atexit.register(log.write, "the hooks ran")
if is_forked:
    rank = multiprocessing.get_context("fork").Process(target=main)
    rank.start()
    rank.join()
    sys.exit(rank.exitcode)
main()
"""


@pytest.mark.parametrize(
    ("ending", "is_forked", "status"),
    [("at once", False, 1), ("later", True, 1), ("after catching it", False, 0)],
)
def test_a_background_failure_that_nobody_saw_fails_the_script(tmp_path, ending, is_forked, status):
    command = [sys.executable, "-c", SAVE_AND_END, ending, str(is_forked)]
    environment = os.environ | {"ZEROCORE_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "A background save failed: OSError: [Errno 28]" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert ended.returncode == status
    assert (tmp_path / "log").read_text() == "the hooks ran"
