import inspect
import json
from types import SimpleNamespace

import pytest
import torch

from zerocore.config.builders import SchedulerConfig
from zerocore.errors import ConfigError
from zerocore.optim import schedules
from zerocore.optim.schedules import VALID_LR_SCHEDULES, build_scheduler

CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 2}
WARMUP = {"warmup_num_steps": 4}
DECAY = {"total_num_steps": 8, **WARMUP}
RANGE = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}

# The rates that DeepSpeed 0.20.3 gives an optimizer whose own is 1.
CASES = [
    ("WarmupLR", WARMUP, [0, 0, 0.5, 0.7925, 1, 1]),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": 0.5}, [0.5, 0.5, 1, 1]),
    (
        "WarmupDecayLR",
        {**DECAY, "warmup_type": "linear", "warmup_max_lr": 1},
        [0, 0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0, 0],
    ),
    (
        "WarmupCosineLR",
        {**DECAY, "warmup_min_ratio": 0.1},
        [0, 0.1, 0.55, 0.8132, 1, 0.8536, 0.5, 0.1465, 0.0001, 0.0001],
    ),
    (
        "OneCycle",
        {**CYCLE, "cycle_first_step_size": 3, "decay_step_size": 1, "decay_lr_rate": 1},
        [1, 1.3333, 1.6667, 2, 1.6667, 1.3333, 1, 0.5, 0.3333],
    ),
    (
        "OneCycle",
        {**CYCLE, "cycle_first_step_size": 4, "cycle_first_stair_count": 2},
        [1, 1, 1.5, 1.5, 2, 1.5, 1.5, 1, 1, 1],
    ),
    ("LRRangeTest", RANGE, [1, 1.5, 2, 2.5]),
    ("LRRangeTest", {**RANGE, "lr_range_test_staircase": True}, [1, 1, 2, 2, 3]),
]


def groups(*rates):
    return SimpleNamespace(param_groups=[{"lr": lr, "betas": (0.9, 0.999)} for lr in rates])


def trace(schedule, steps, read=lambda group: group["lr"]):
    """What the first group holds at each of the next updates."""
    values = []
    for _ in range(steps):
        values.append(read(schedule.optimizer.param_groups[0]))
        schedule.step()
        assert schedule.get_last_lr() == [group["lr"] for group in schedule.optimizer.param_groups]
    return values


@pytest.mark.parametrize(("name", "params", "rates"), CASES)
def test_rates_equal_deepspeeds(name, params, rates):
    schedule = build_scheduler(name, params, groups(1))
    assert trace(schedule, len(rates)) == pytest.approx(rates, abs=6e-5)


@pytest.mark.parametrize(("name", "params", "rates"), CASES)
def test_a_loaded_schedule_goes_on_alike(name, params, rates):
    unbroken, resumed = (build_scheduler(name, params, groups(1)) for _ in range(2))
    trace(unbroken, 3)
    resumed.load_state_dict(json.loads(json.dumps(unbroken.state_dict())))
    assert resumed.optimizer.param_groups[0]["lr"] == rates[0]
    assert trace(resumed, 8)[1:] == trace(unbroken, 8)[1:]


def test_one_cycle_moves_the_first_beta_against_the_rate():
    params = {**CYCLE, "cycle_first_step_size": 2, "decay_step_size": 1, "decay_mom_rate": 0.01}
    first, second = zip(
        *trace(build_scheduler("OneCycle", params, groups(1)), 6, lambda group: group["betas"]),
        strict=True,
    )
    assert first == pytest.approx([0.8, 0.85, 0.8, 0.85, 0.9, 0.909])
    assert set(second) == {0.99}


def test_one_cycle_leaves_an_optimizer_without_betas_alone():
    optimizer = SimpleNamespace(param_groups=[{"lr": 5}])
    build_scheduler("OneCycle", CYCLE, optimizer)
    assert optimizer.param_groups == [{"lr": 1}]


def test_each_group_has_its_own_peak_even_if_added_later():
    optimizer = groups(1, 2)
    schedule = schedules.WarmupLR(optimizer, warmup_num_steps=4, warmup_type="linear")
    optimizer.param_groups.append({"lr": 4})
    schedule.step(2)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 1, 2]


def test_bounds_per_group():
    schedule = build_scheduler("LRRangeTest", {"lr_range_test_min_lr": [3, 4]}, groups(1, 1))
    assert schedule.get_lr() == [3, 4]


def test_a_tensor_rate_is_set_in_place():
    rate = torch.tensor(2.0)
    schedules.WarmupLR(groups(rate), warmup_num_steps=4, warmup_type="linear").step(1)
    assert rate == 0.5


def test_other_names_come_from_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = build_scheduler("steplr", {"step_size": "2", "gamma": 0.5}, optimizer)
    optimizer.step()
    assert trace(schedule, 5) == [1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("WarmupDecay", {}, "Did you mean WarmupDecayLR"),
        ("WarmupDecayLR", {"total_num_steps": "auto"}, "total_num_steps: .* no default"),
        ("WarmupLR", {"warmup_steps": 3}, "Did you mean scheduler.params.warmup_num_steps"),
        ("WarmupLR", {"warmup_type": 1}, 'Use "log" or "linear"'),
        ("WarmupLR", {"warmup_max_lr": [1, 2]}, "2 values, but the optimizer has 1"),
        ("StepLR", {}, "step_size: .* no default"),
        ("StepLR", {"step_size": 1, "gama": 1}, "gama: StepLR has no such argument"),
        ("ConstantLR", {"factor": 7}, "do not suit ConstantLR"),
    ],
)
def test_bad_names_and_arguments(name, params, message):
    with pytest.raises(ConfigError, match=message):
        build_scheduler(name, params, torch.optim.SGD([torch.zeros(1)], lr=1))


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: schedules.WarmupLR(optimizer, warmup_num_steps=-1),
        lambda optimizer: schedules.WarmupDecayLR(optimizer, 10, warmup_num_steps=None),
        lambda optimizer: schedules.WarmupCosineLR(optimizer, 10, warmup_num_steps=-1),
        lambda optimizer: schedules.OneCycle(optimizer, 0, 1, cycle_second_step_size=-1),
    ],
)
def test_a_class_refuses_a_negative_or_missing_length(make):
    with pytest.raises(ValueError, match="Use a number of steps"):
        make(torch.optim.Adam([torch.zeros(1)]))


def test_an_unknown_warmup_type_means_log_with_a_warning(capsys):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    params = {"warmup_max_lr": 1, "warmup_num_steps": 4, "warmup_type": "cosine"}
    for make in (lambda o, **p: build_scheduler("WarmupLR", p, o), schedules.WarmupLR):
        assert trace(make(optimizer, **params), 3) == [0, 0, 0.5]
        assert capsys.readouterr().err.count('so "log" is used') == 1


def test_one_cycle_reports_the_high_momentum_before_its_first_step():
    optimizer = torch.optim.Adam([torch.zeros(1)])
    assert schedules.OneCycle(optimizer, 0, 1).get_mom() == [(0.9, 0.99)]
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.99)


@pytest.mark.parametrize("name", VALID_LR_SCHEDULES)
def test_the_config_declares_each_argument_with_its_default(name):
    _, *arguments = inspect.signature(getattr(schedules, name)).parameters.values()
    fields = SchedulerConfig.known_types[name].model_fields
    assert {name: field.default for name, field in fields.items()} == {
        argument.name: None if argument.default is argument.empty else argument.default
        for argument in arguments
    }
