"""The kernel benchmark does its real work here, but reads a clock that the test moves."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import kernels
from zerocore.op_builder import ops_for


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the benchmark, and returns its figures for the host."""

    def run_benchmark():
        results, threads = tmp_path / "results.json", torch.get_num_threads()
        options = ["--small", "--tensors", 3, "--rounds", 3, "--threads", threads]
        monkeypatch.setattr(sys, "argv", ["kernels.py", *map(str, [*options, "--json", results])])
        kernels.main()
        return json.loads(results.read_text())[-1]

    return run_benchmark


@pytest.fixture
def takes(monkeypatch):
    """`takes(owner, method, *milliseconds)` has its calls move the clock by each in turn."""
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(kernels, "time", clock)

    def set_times(owner, method, *milliseconds):
        real, times = getattr(owner, method), itertools.cycle(milliseconds)

        def slowed(*args, **kwargs):
            start = clock.seconds
            result = real(*args, **kwargs)
            clock.seconds = start + next(times) / 1000
            return result

        monkeypatch.setattr(owner, method, slowed)

    return set_times


@pytest.mark.parametrize(("peer", "ratio"), [(12, "3.00x"), (5, "1.25x")])
def test_the_figures_are_medians_after_a_warm_up(run, takes, monkeypatch, capsys, peer, ratio):
    takes(kernels.Zerocore, "step", 500, 3, 20, 4)
    takes(kernels.Torch, "step", peer)
    takes(torch.Tensor, "copy_", 2)

    def ops_with_a_timed_norm(device):
        ops = SimpleNamespace(adam=ops_for(device).adam, sum_squares=ops_for(device).sum_squares)
        takes(ops, "sum_squares", 0.5)
        return ops

    monkeypatch.setattr(kernels, "ops_for", ops_with_a_timed_norm)
    on_host = run()
    assert (on_host["implementation"], on_host["elements"]) == ("C++", 500_000)
    assert on_host["step_ms"]["zerocore"] == pytest.approx(4)
    assert on_host["speed_up"]["Torch"] == pytest.approx(peer / 4)
    # The norm reads 2 MB. The copy reads as much, and writes it.
    assert (on_host["norm_gb_per_s"], on_host["copy_gb_per_s"]) == pytest.approx((4, 2))
    rows = capsys.readouterr().out.splitlines()
    assert "4.00 ms" in [row for row in rows if "zerocore step" in row][-1]
    assert ratio in [row for row in rows if "Torch step" in row][-1]


def test_a_contender_that_does_less_work_is_refused(run, monkeypatch):
    monkeypatch.setattr(kernels.Zerocore, "step", lambda self: None)
    with pytest.raises(AssertionError, match="not close"):
        run()
