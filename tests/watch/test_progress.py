import logging
import re
from collections import Counter
from unittest import mock

import pytest
import torch

from tests.parity import Net, config_for, engine_for, plain_loss, seeded, sgd, train_engine
from tests.parity import train_reference as train_plainly
from tests.ranks import logged
from zerocore import phases
from zerocore.comm.order import Order


def lines_of(config, steps, loss_of=plain_loss, backward=None):
    with engine_for(seeded(Net), config) as engine, logged(logging.INFO) as lines:
        train_engine(engine, loss_of, steps, backward)
    return [line for line in lines if line.startswith("step ")]


def fields_of(line):
    return dict(part.rpartition(" ")[::2] for part in line.split(" | "))


@pytest.mark.parametrize("same_host", [True, False])
def test_the_line_has_the_jobs_loss_and_norm(ranks, same_host):
    def run():
        model = seeded(Net)
        expected = train_plainly(model, plain_loss, sgd(model.parameters()), 4, gas=2)
        config = config_for(3, gas=2, steps_per_print=2, same_host_transport=same_host)
        return expected, lines_of(config, 4)

    ((losses, norms), lines), ((other_losses, _), other_lines) = ranks(2).run(run)
    assert other_lines == []
    for step, line in zip((2, 4), lines, strict=True):
        window = slice(2 * step - 2, 2 * step)
        fields = fields_of(line)
        assert fields["step"] == str(step)
        mean = sum(losses[window] + other_losses[window]) / 4
        assert float(fields["loss"]) == pytest.approx(mean, rel=2e-4)
        assert float(fields["norm"]) == pytest.approx(norms[step - 1], rel=2e-4)
        assert (fields["lr"], fields["loss scale"], fields["skipped"]) == ("0.05", "1", "0")
        assert re.search(r"\| [\d.]+ samples/s \| peak memory \d+\.\d\d GiB$", line)


def test_a_skipped_step_shows_its_norm_and_the_lower_scale(ranks):
    def infinite_at_first(model, rank, index):
        return plain_loss(model, rank, index) * (torch.inf if (rank, index) == (1, 0) else 1)

    fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
    config = config_for(2, steps_per_print=1, fp16=fp16)
    first, second = map(fields_of, ranks(2).run(lines_of, config, 2, infinite_at_first)[0])
    assert (first["loss"], first["loss scale"], first["skipped"]) == ("inf", "8", "1")
    assert first["norm"] in ("inf", "nan")
    assert second["skipped"] == "1" and 0 < float(second["norm"]) < 100


def test_the_loss_is_left_out_when_the_script_calls_backward_itself(ranks):
    config = config_for(2, steps_per_print=1)
    (line,), _ = ranks(2).run(lines_of, config, 1, backward=lambda _, loss: loss.backward())
    assert fields_of(line)["loss"] == "-"


@pytest.mark.parametrize(("every", "steps"), [(None, [1, 2, 3, 4]), (2, [2, 4])])
def test_the_breakdown_splits_a_step(ranks, every, steps):
    def run():
        lines = lines_of(config_for(3, wall_clock_breakdown=True, steps_per_print=every), 4)
        assert phases.clock.users == 0
        return [line for line in lines if "forward" in line]

    names = ("forward", "backward", "communication", "optimizer", "other")
    pattern = r"step (\d+)" + "".join(rf" \| {name} (\d+\.\d) ms" for name in names)
    matches = [re.fullmatch(pattern, line) for line in ranks(2).run(run)[0]]
    assert [int(match[1]) for match in matches] == steps
    assert all(float(time) > 0 for match in matches for time in match.groups()[1:5])


def test_time_goes_to_the_innermost_phase():
    if phases.get_accelerator().name != "cpu":
        pytest.skip("the device keeps its own time")
    clock = phases.Clock()
    with (
        mock.patch("time.perf_counter", side_effect=[0, 1, 3, 7, 15, 31]),
        clock.timing("backward"),
        clock.timing("communication"),
        clock.timing("communication"),
    ):
        pass
    assert clock.read() == {"forward": 0, "backward": 17e3, "communication": 14e3, "optimizer": 0}


def test_phases_carry_profiler_labels(ranks):
    def run():
        with engine_for(seeded(Net), config_for(3)) as engine, torch.profiler.profile() as trace:
            train_engine(engine, plain_loss, 2)
        return Counter(event.name for event in trace.events())

    for counts in ranks(2).run(run):
        assert [counts[f"zerocore.{n}"] for n in ("forward", "backward", "optimizer")] == [2, 2, 2]
        assert counts["zerocore.communication"] > 0


def test_only_a_step_that_reports_reads_the_loss_or_meets_the_ranks(ranks):
    def costs(**settings):
        with engine_for(seeded(Net), config_for(2, **settings)) as engine:
            meet = mock.patch.object(
                Order, "all_gather_object", autospec=True, side_effect=Order.all_gather_object
            )
            with meet as meetings, torch.profiler.profile() as trace:
                engine._reporter.note_loss(torch.ones(()))
                engine.global_steps, engine.train_state.verdict = 1, mock.Mock(norm=1.0)
                engine._reporter.after_update(8)
        return meetings.call_count, sum(event.name == "aten::item" for event in trace.events())

    def run():
        return costs(), costs(steps_per_print=2), costs(steps_per_print=1)

    assert ranks(2).run(run) == [((0, 0), (0, 0), (1, 1))] * 2


def test_the_summary_names_a_schedule_that_the_script_keeps_to_itself(ranks):
    def scheduled(parameters):
        return torch.optim.lr_scheduler.StepLR(sgd(parameters), 1).optimizer

    def run():
        with logged(logging.INFO) as lines, engine_for(seeded(Net), config_for(1), scheduled):
            return lines[-1:]

    assert ranks(2).run(run) == [["optimizer: SGD, the script's own schedule, clipping at 1"], []]
