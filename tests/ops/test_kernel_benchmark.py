import json
import sys

import torch

from benchmarks import kernels


def test_the_benchmark_runs_at_a_small_size(tmp_path, monkeypatch, capsys):
    results = tmp_path / "results.json"
    options = ["--small", "--tensors", 3, "--rounds", 1, "--threads", torch.get_num_threads()]
    monkeypatch.setattr(sys, "argv", ["kernels.py", *map(str, options), "--json", str(results)])
    kernels.main()
    on_host = json.loads(results.read_text())[-1]
    assert on_host["implementation"] == "C++"
    assert on_host["speed_up"]["Torch"] > 0
    assert "zerocore step" in capsys.readouterr().out
