"""`runtime.lr_schedules`: the schedules, their names as constants, and flags for argparse."""

import argparse
from typing import Any

from zerocore.config.builders import SchedulerConfig
from zerocore.optim import schedules

_SCHEDULES = SchedulerConfig.known_types
_KEYS = {key: model for model in _SCHEDULES.values() for key in model.model_fields}

# DeepSpeed's defaults for the flags, which are not the schedules' own. -1 leaves a key out.
_FLAGS: dict[str, Any] = {
    "lr_range_test_min_lr": 0.001, "lr_range_test_step_rate": 1.0, "lr_range_test_step_size": 1000,
    "lr_range_test_staircase": False, "cycle_first_step_size": 1000, "cycle_first_stair_count": -1,
    "cycle_second_step_size": -1, "cycle_second_stair_count": -1, "decay_step_size": 1000,
    "cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "decay_lr_rate": 0.0, "cycle_min_mom": 0.8,
    "cycle_max_mom": 0.9, "decay_mom_rate": 0.0, "warmup_min_lr": 0.0, "warmup_max_lr": 0.001,
    "warmup_num_steps": 1000, "warmup_type": "log", "warmup_min_ratio": 0.01, "cos_min_ratio": 0.01,
}  # fmt: skip

_CONSTANTS = {
    "LR_SCHEDULE": "lr_schedule",
    "LR_RANGE_TEST": "LRRangeTest",
    "ONE_CYCLE": "OneCycle",
    "WARMUP_LR": "WarmupLR",
    "WARMUP_DECAY_LR": "WarmupDecayLR",
    "WARMUP_COSINE_LR": "WarmupCosineLR",
    "WARMUP_LOG_RATE": "log",
    "WARMUP_LINEAR_RATE": "linear",
    **{key.upper(): key for key in _KEYS},
}


def __getattr__(name: str) -> Any:
    return _CONSTANTS[name] if name in _CONSTANTS else getattr(schedules, name)


def add_tuning_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--lr_schedule`, and a flag for each of the schedules' arguments."""
    group = parser.add_argument_group("learning-rate schedule")
    group.add_argument("--lr_schedule", help=f"one of {', '.join(_SCHEDULES)}")
    group.add_argument("--cycle_momentum", action="store_true", help="for the script to read")
    for key, default in _FLAGS.items():
        kind = _flag if isinstance(default, bool) else type(default)
        group.add_argument(f"--{key}", type=kind, default=default, help=_KEYS[key].key(key).text)
    return parser


def get_config_from_args(args: Any) -> tuple[dict[str, Any] | None, str | None]:
    """The `scheduler` section that the flags describe and None, or None and why there is none."""
    if (name := getattr(args, "lr_schedule", None)) is None:
        return None, "--lr_schedule is not given."
    if name not in _SCHEDULES:
        return None, f"--lr_schedule is {name}. Use one of {', '.join(_SCHEDULES)}."
    given = {key: getattr(args, key, -1) for key in _SCHEDULES[name].model_fields if key in _FLAGS}
    return {"type": name, "params": {k: value for k, value in given.items() if value != -1}}, None


def _flag(text: str) -> bool:
    return text.lower() not in ("", "0", "false")
