"""`flops_profiler` and `comms_logger`, against counts worked out by hand."""

import logging
import re

import pytest
import torch
from torch import nn

import zerocore
from tests import parity
from tests.parity import Net, config_for, engine_for, plain_loss, seeded, train_engine
from tests.ranks import logged
from zerocore.compat.comm import reset_log
from zerocore.engine.report.flops import FlopCount

# Of one micro-batch of `Net`. The stem's input needs no gradient.
STEM, BLOCKS, HEAD = (2 * 4 * size for size in (8 * 8, 3 * 2 * 8 * 13, 8 * 3))
FORWARD = STEM + BLOCKS + HEAD
BACKWARD = 2 * FORWARD - STEM


def profiled(stage, file, gas=1, profile_step=1, **settings):
    section = {"enabled": True, "output_file": str(file), "profile_step": profile_step}
    return config_for(stage, gas, flops_profiler=section, **settings)


def kiloflops(file):
    found = re.findall(r"^(?:forward|backward): ([\d.]+) KFLOP", file.read_text(), re.MULTILINE)
    return [float(each) for each in found]


@pytest.mark.parametrize(("stage", "same_host"), [(0, True), (2, False), (3, True), (3, False)])
def test_a_counted_step_trains_like_any_other(ranks, tmp_path, stage, same_host):
    config = profiled(stage, file := tmp_path / "flops.txt", gas=2, same_host_transport=same_host)
    ranks(2).run(parity.check_parity, Net, config | {"comms_logger": {"enabled": True}})
    assert kiloflops(file) == [round(2 * each / 1000, 2) for each in (FORWARD, BACKWARD)]
    assert re.search(r"^  blocks \(ModuleList\) +735 +9.98 K +87.6% ", file.read_text(), re.M)
    assert "step 2 " in file.read_text() and "parameters: 834" in file.read_text()


def test_the_progress_line_has_the_rate_from_the_counted_step_on(ranks, tmp_path):
    def run():
        config = profiled(2, tmp_path / "flops.txt", steps_per_print=1)
        with engine_for(seeded(Net), config) as engine, logged(logging.INFO) as lines:
            train_engine(engine, plain_loss, 1)
            with torch.no_grad():
                plain_loss(engine, 0, 0)  # Evaluation does not count.
            train_engine(engine, plain_loss, 2)
        return lines

    first, *later = ranks(2).run(run)[0]
    assert "FLOP" not in first and len(later) == 2
    for line in later:
        samples, flops, prefix = re.search(r"(\S+) samples/s \| (\S+) (\w?)FLOP/s", line).groups()
        achieved = float(flops) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}[prefix]
        assert achieved == pytest.approx(float(samples) * (FORWARD + BACKWARD) / 8, rel=0.03)


def test_recomputation_counts_and_a_plain_backward_is_estimated(ranks, tmp_path):
    def run(file, backward=None, **settings):
        with engine_for(seeded(Net), profiled(3, file, profile_step=0, **settings)) as engine:
            train_engine(engine, plain_loss, 1, backward)

    ranks(2).run(run, file := tmp_path / "a", activation_checkpointing={"enabled": True})
    forward, backward = kiloflops(file)
    assert forward == round(FORWARD / 1000, 2) and BACKWARD < 1000 * backward < BACKWARD + FORWARD
    ranks(2).run(run, file, lambda _, loss: loss.backward())
    assert kiloflops(file)[1] == round(2 * FORWARD / 1000, 2) and "estimated" in file.read_text()


@pytest.mark.parametrize("profile_step", [0, 1])
def test_compiled_blocks_are_counted_and_stay_compiled(ranks, tmp_path, profile_step):
    def run():
        calls = []

        def backend(graph, _):
            return lambda *args: (calls.append(1), graph(*args))[1]

        torch.compiler.reset()
        with engine_for(seeded(Net), profiled(3, tmp_path / "a", 1, profile_step)) as engine:
            engine.compile(backend, {"fullgraph": True})
            train_engine(engine, plain_loss, 3)
        torch.compiler.reset()
        return len(calls)

    assert ranks(2).run(run) == [2 * 3] * 2
    assert kiloflops(tmp_path / "a") == [round(each / 1000, 2) for each in (FORWARD, BACKWARD)]


def test_a_report_that_cannot_be_written_does_not_end_the_run(ranks, tmp_path):
    def run():
        with engine_for(seeded(Net), profiled(1, tmp_path)) as engine, logged() as warnings:
            train_engine(engine, plain_loss, 3)
        return warnings

    (warning,), () = ranks(2).run(run)
    assert "output_file cannot be written" in warning


def test_attention_is_both_products_in_full():
    query = torch.randn(2, 3, 5, 8, requires_grad=True)
    with (count := FlopCount(nn.Identity())).counting():
        nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    assert count.total == 2 * (2 * 2 * 3 * 5 * 5 * 8)


@pytest.mark.parametrize("transport", ["shared memory", "gloo", "as on GPUs"])
def test_each_collective_is_counted_once_with_its_bytes(ranks, transport):
    def run(stage, **section):
        config = config_for(stage, gas=2, zero={"reduce_bucket_size": 10**6})
        config |= {"comms_logger": section, "same_host_transport": transport == "shared memory"}
        with engine_for(nn.Linear(8, 128, bias=False), config) as engine:
            reset_log()
            train_engine(engine, plain_loss, 3)
        found = zerocore.comm.log_summary(show_straggler=True, return_dict=True)["summary"]
        rows = [(name, size, row) for name in found for size, row in found[name].items()]
        assert all(0 <= row["total_straggler_ms"] < row["total_latency_ms"] for *_, row in rows)
        return {(name, size): row["count"] for name, size, row in rows}

    def all_runs():
        chosen = {"prof_all": False, "prof_ops": ["all_gather_into_tensor"]}
        return [run(0, enabled=True), run(2, enabled=True), run(2, enabled=True, **chosen), run(2)]

    def on_rank():
        if transport != "as on GPUs":
            return all_runs()
        with parity.gpu_collectives():
            return all_runs()

    gathers = {("all_gather_into_tensor", 4096): 3}
    expected = [{("all_reduce", 4096): 3}, {("reduce_scatter_tensor", 4096): 6} | gathers, gathers]
    assert ranks(2).run(on_rank) == [[*expected, {}]] * 2
