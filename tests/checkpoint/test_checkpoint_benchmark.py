"""That the checkpoint benchmark times the work that it names, and how it reads its instruments."""

import threading
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks import checkpoint
from tests.checkpoint.runs import assert_same
from tests.parity import full_weights
from zerocore import Engine
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint as read_weights

WIDTH = 64


def test_a_round_measures_each_operation_and_cleans_up(ranks, tmp_path):
    folder = tmp_path / "round"

    def run():
        engine = checkpoint.trained_engine(WIDTH, bf16=True)
        weights = {name: weight.cpu() for name, weight in full_weights(engine.module).items()}

        def raw_write():
            # A float32 master and two moments for each element, and at most a little padding.
            elements = sum(weight.numel() for weight in weights.values())
            written = sum(path.stat().st_size for path in folder.glob("raw*"))
            assert 12 * elements <= written <= 13 * elements

        def save():
            assert_same(read_weights(folder / "saved"), weights)
            # Move on, so that the load has something to undo.
            engine.backward(engine(torch.ones(1, WIDTH, dtype=torch.bfloat16)).sum())
            engine.step()
            assert engine.global_steps == 2

        def load():
            assert engine.global_steps == 1
            assert_same({n: w.cpu() for n, w in full_weights(engine.module).items()}, weights)

        def export():
            assert_same(load_file(folder / "exported/model.safetensors"), weights)

        def async_save():
            handle.wait()
            assert_same(read_weights(folder / "saved", "async"), weights)

        checks, handle = iter([raw_write, save, load, export, async_save]), None

        def check_instead_of_timing(action):
            action()
            dist.barrier()
            (check := next(checks))()
            dist.barrier()
            return check.__name__

        def save_and_keep_handle(*args, real=engine.save_checkpoint, **kwargs):
            nonlocal handle
            handle = real(*args, **kwargs)
            return handle

        with (
            mock.patch.object(checkpoint, "measure", check_instead_of_timing),
            mock.patch.object(engine, "save_checkpoint", save_and_keep_handle),
            mock.patch("os.sync"),  # It would wait for everything else on the machine.
        ):
            results = checkpoint.one_round(engine, folder)
        engine.destroy()
        return results

    assert ranks(2).run(run)[0] == {
        "raw write and fsync": "raw_write",
        "save": "save",
        "load": "load",
        "export": "export",
        "async save, until it returns": "async_save",
    }
    assert not list(tmp_path.iterdir())


def test_the_cost_per_tensor_is_that_of_a_save_and_a_load(ranks, tmp_path):
    def run():
        now = SimpleNamespace(clock=0, cpu=0)

        def taking(seconds, method):
            def call(engine, folder):
                assert len(list(engine.module.parameters())) == 200
                assert method(engine, folder) != (None, None)
                now.clock, now.cpu = now.clock + seconds, now.cpu + seconds / 2

            return call

        clocks = SimpleNamespace(perf_counter=lambda: now.clock, process_time=lambda: now.cpu)
        save, load = taking(2, Engine.save_checkpoint), taking(4, Engine.load_checkpoint)
        with (
            mock.patch.multiple(checkpoint, time=clocks, ROUNDS=1),
            mock.patch.multiple(Engine, save_checkpoint=save, load_checkpoint=load),
        ):
            return checkpoint.cost_per_tensor(200, tmp_path / "saved")

    assert ranks(2).run(run)[0] == {
        "save": {"clock": 10_000, "cpu": 5_000},
        "load": {"clock": 20_000, "cpu": 10_000},
    }
    assert not list(tmp_path.iterdir())


def test_a_measurement_is_the_slowest_ranks_time_and_the_highest_rise_in_memory(ranks):
    def run():
        seconds, rise = [(3, 700), (5, 200)][dist.get_rank()]
        state, peak_seen = SimpleNamespace(now=100, rss=1000), threading.Event()

        def memory_info():
            if (rss := state.rss) > 1000:
                peak_seen.set()
            return SimpleNamespace(rss=rss)

        def action():
            state.rss += rise
            assert peak_seen.wait(60), "nothing samples the memory"
            state.now, state.rss = state.now + seconds, 1000

        with mock.patch.multiple(
            checkpoint,
            time=SimpleNamespace(perf_counter=lambda: state.now),
            psutil=SimpleNamespace(Process=lambda: SimpleNamespace(memory_info=memory_info)),
        ):
            return checkpoint.measure(action)

    assert ranks(2).run(run) == [(5, 700)] * 2
