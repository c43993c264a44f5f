"""The worker really runs beside training, on its own cores, and never outlives the engine."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.parity import full_weights
from tests.zenflow.running import EXACT, probe_engine, train, zenflow_config
from zerocore.accelerator import get_accelerator
from zerocore.errors import ZerocoreError
from zerocore.optim.zenflow.worker import Cores, divide_cores


def worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("zenflow")]


def test_training_goes_on_for_a_window_while_the_update_is_held_up(ranks):
    def check():
        with probe_engine(zenflow_config()) as engine:
            train(engine, range(4))
            gate = threading.Event()
            held = engine.train_state.optimizer.worker.update(lambda: gate.wait(30))
            train(engine, range(4, 7))  # The first closes a window; the next would land it.
            assert not held.done()
            gate.set()

    ranks(1).run(check)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_failure_is_raised_by_step_on_all_ranks_until_a_load(ranks, tmp_path, overlap):
    def check():
        with probe_engine(zenflow_config(zenflow={"overlap_step": overlap})) as engine:
            train(engine, range(4))
            engine.save_checkpoint(tmp_path)
            train(engine, range(4, 9))
            expected = full_weights(engine.module)
            if dist.get_rank() == 1:
                worker = engine.train_state.optimizer.worker
                worker.wait([worker.update(lambda: torch.ones(2).add_(torch.ones(3)))])
            for _ in range(2):
                with pytest.raises(ZerocoreError, match="on rank 1: RuntimeError") as raised:
                    train(engine, [9])
                assert isinstance(raised.value.__cause__, RuntimeError) == (dist.get_rank() == 1)
            with pytest.raises(ZerocoreError, match="host update failed"):
                engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
            train(engine, range(4, 9))
            torch.testing.assert_close(full_weights(engine.module), expected, **EXACT)
        assert not worker_threads()

    ranks(2).run(check)


def test_destroy_ends_the_worker_and_gives_back_its_cores(ranks):
    def check():
        before, usable = Cores.current(), get_accelerator().usable_cores()
        with probe_engine(zenflow_config()) as engine:
            with probe_engine(zenflow_config()):  # A second engine must not halve them again.
                own = {frozenset(os.sched_getaffinity(t.native_id)) for t in worker_threads()}
            train(engine, range(5))
            training = Cores.current().allowed
            assert len(worker_threads()) == 2 and len(own) == 1
            if usable > 1:
                assert training.isdisjoint(*own) and training.union(*own) == before.allowed
        assert not worker_threads() and Cores.current() == before
        engine.flush()  # There is nothing left to land.

    ranks(1).run(check)


@pytest.mark.parametrize(
    ("cores", "usable", "place", "share", "training", "worker"),
    [
        (2, 2, (0, 1), 0.5, ({0}, 1), ({1}, 1)),
        (8, 8, (0, 1), 0.75, (range(6), 4), ({6, 7}, 2)),
        (8, 8, (1, 2), 0.5, ({4, 5}, 2), ({6, 7}, 2)),
        (4, 4, (0, 1), 0.0, ({0}, 1), ({1, 2, 3}, 3)),
        (4, 4, (0, 1), 1.0, ({0, 1, 2}, 3), ({3}, 1)),
        (8, 2, (0, 1), 0.5, (range(4), 1), (range(4, 8), 1)),  # Under a quota.
        (2, 2, (1, 2), 0.5, ({0, 1}, 4), ({0, 1}, 1)),  # With one core a rank they share.
        (0, 4, (0, 1), 0.5, ((), 2), ((), 2)),  # A system that does not bind threads.
    ],
)
def test_dividing_the_cores(cores, usable, place, share, training, worker):
    expected = tuple(Cores(frozenset(allowed), threads) for allowed, threads in (training, worker))
    assert divide_cores(Cores(frozenset(range(cores)), 4), usable, *place, share) == expected


def leave_a_result_pending():
    """Returns the children of the process, in which the engine stays alive."""
    manager = probe_engine(zenflow_config())
    threading.main_thread().keeps = manager
    train(manager.__enter__(), range(5))
    assert len(worker_threads()) == 2
    return [child.pid for child in psutil.Process().children(recursive=True)]


def test_a_kill_leaves_nothing_since_the_worker_is_no_process(fresh_ranks):
    pool = fresh_ranks(1)
    assert pool.run(leave_a_result_pending) == [[]]
    tasks = [thread.id for thread in psutil.Process(pool.processes[0].pid).threads()]
    pool.close()
    assert len(tasks) > 2 and not any(Path(f"/proc/{task}").exists() for task in tasks)


def test_a_script_exits_without_destroy():
    script = """
import sys, time, zerocore
from tests.zenflow.running import Probe, train, two_groups, zenflow_config
engine, *_ = zerocore.initialize(model=Probe(), optimizer=two_groups, config=zenflow_config())
train(engine, range(4))
engine.train_state.optimizer.worker.update(lambda: time.sleep(0.3))
train(engine, [4])
"""
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
