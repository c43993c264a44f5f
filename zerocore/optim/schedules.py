"""DeepSpeed's five learning-rate schedules, for anything with `param_groups`.

Each is a function of `last_batch_iteration`, which is -1 until the first `step()`. That is
why the warm-up schedules give their first rate to two updates.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch

from zerocore.config import load_config
from zerocore.errors import ConfigError
from zerocore.log import warn_once

PerGroup = float | Sequence[float]


class _Schedule(abc.ABC):
    """Subclasses store their settings first: this constructor already sets the first rates."""

    def __init__(self, optimizer: Any, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self._optimizer_lrs: list[float] = []
        self._first_added = len(optimizer.param_groups)
        self.step(last_batch_iteration)

    @abc.abstractmethod
    def get_lr(self) -> list[float]:
        """Each parameter group's rate at the current step."""

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Advance by one step, or jump to the given one, and set the optimizer's rates."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"last_batch_iteration": self.last_batch_iteration}
        # A resumed run would otherwise take an added group's scheduled rate for its original one.
        if added := self._optimizer_lrs[self._first_added :]:
            state["added_groups"] = [self._first_added, added]
        return state

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        """Restore the position only: the optimizer's own state holds its current rates."""
        self.last_batch_iteration = sd["last_batch_iteration"]
        first, rates = sd.get("added_groups", (0, ()))
        if rates and first + len(rates) <= len(self.optimizer.param_groups):
            self._original_lrs()[first : first + len(rates)] = rates

    def _original_lrs(self) -> list[float]:
        """The rate that each group came with, also for a group added during training."""
        new_groups = self.optimizer.param_groups[len(self._optimizer_lrs) :]
        self._optimizer_lrs += [float(group["lr"]) for group in new_groups]
        return self._optimizer_lrs

    def _per_group(self, name: str) -> list[float]:
        value, count = getattr(self, name), len(self.optimizer.param_groups)
        if not isinstance(value, Sequence):
            return [value] * count
        if len(value) != count:
            raise ConfigError(
                f"{name} has {len(value)} values, but the optimizer has {count} parameter groups. "
                "Give one number, or one for each group."
            )
        return list(value)


def _between(lows: list[float], highs: list[float], share: float) -> list[float]:
    return [low + (high - low) * share for low, high in zip(lows, highs, strict=True)]


def _require_positive(name: str, value: float) -> None:
    if value <= 0:
        raise ConfigError(f"{name} is {value}. Use a number above 0.")


def _require_count(name: str, value: Any) -> None:
    if value is None or value < 0:
        raise ConfigError(f"{name} is {value}. Use a number of steps, 0 or more.")


class _Warmup(_Schedule):
    def __init__(
        self, optimizer: Any, warmup_num_steps: int, warmup_type: str, last_batch_iteration: int
    ) -> None:
        if warmup_type not in ("log", "linear"):
            warn_once(f'warmup_type is {warmup_type!r}, not "log" or "linear", so "log" is used.')
            warmup_type = "log"
        _require_count("warmup_num_steps", warmup_num_steps)
        self.warmup_num_steps = max(2, warmup_num_steps)
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def _warmup_share(self) -> float:
        """From 0 at the start to 1 once warm."""
        index = max(0, self.last_batch_iteration)
        if self.warmup_type == "log":
            return min(1.0, math.log(index + 1, self.warmup_num_steps))
        return min(1.0, index / self.warmup_num_steps)


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr`, by default the optimizer's, and stays."""

    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.warmup_min_lr = warmup_min_lr
        self.warmup_max_lr = warmup_max_lr
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        from_optimizer = self.warmup_max_lr is None
        peaks = self._original_lrs() if from_optimizer else self._per_group("warmup_max_lr")
        return _between(self._per_group("warmup_min_lr"), peaks, self._share())

    def _share(self) -> float:
        return self._warmup_share()


class WarmupDecayLR(WarmupLR):
    """Rises like WarmupLR, then falls linearly to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        warmup = (warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)
        super().__init__(optimizer, *warmup, last_batch_iteration)

    def _share(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmup_share()
        steps_left = max(0, self.total_num_steps - self.last_batch_iteration)
        return steps_left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_Warmup):
    """Rises to the optimizer's rate, then follows half a cosine to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        return [lr * self.get_lr_ratio() for lr in self._original_lrs()]

    def get_lr_ratio(self) -> float:
        index, warmup = self.last_batch_iteration, self.warmup_num_steps
        if index < 0:
            return 0.0
        if index < warmup:
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._warmup_share()
        progress = min(1.0, (index - warmup + 1) / max(1, self.total_num_steps - warmup))
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * cosine


class LRRangeTest(_Schedule):
    """Grows linearly without end, to find the rate at which training diverges."""

    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        _require_positive("lr_range_test_step_size", lr_range_test_step_size)
        self.lr_range_test_min_lr = lr_range_test_min_lr
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [lr * growth for lr in self._per_group("lr_range_test_min_lr")]


class OneCycle(_Schedule):
    """Goes up and down once, with the first beta moving the other way, and then decays."""

    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        _require_positive("cycle_first_step_size", cycle_first_step_size)
        if cycle_momentum and any("betas" not in group for group in optimizer.param_groups):
            warn_once("OneCycle: cycle_momentum has no effect, as the optimizer has no betas.")
            cycle_momentum = False
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        _require_count("cycle_second_step_size", cycle_second_step_size)
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        self.cycle_min_lr, self.cycle_max_lr = cycle_min_lr, cycle_max_lr
        self.cycle_min_mom, self.cycle_max_mom = cycle_min_mom, cycle_max_mom
        self.steps_up, self.steps_down = cycle_first_step_size, cycle_second_step_size
        self.stairs_up, self.stairs_down = cycle_first_stair_count, cycle_second_stair_count
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.decay_step_size = decay_step_size
        self.cycle_momentum = cycle_momentum
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        lows, highs = self._per_group("cycle_min_lr"), self._per_group("cycle_max_lr")
        divisor = 1 + self.decay_lr_rate * self._decay_intervals()
        return [lr / divisor for lr in _between(lows, highs, self._height())]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Each group's betas. As in DeepSpeed, they end in 0.99."""
        if not self.cycle_momentum:
            return None
        lows, highs = self._per_group("cycle_min_mom"), self._per_group("cycle_max_mom")
        betas = _between(highs, lows, self._height())
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        return [(beta * growth, 0.99) for beta in betas]

    def step(self, batch_iteration: int | None = None) -> None:
        super().step(batch_iteration)
        pairs = self.get_mom() or []
        if pairs and self.last_batch_iteration < 0:  # As in DeepSpeed, the first update's are low.
            pairs = [(beta, 0.99) for beta in self._per_group("cycle_min_mom")]
        for group, betas in zip(self.optimizer.param_groups, pairs, strict=False):
            group["betas"] = betas

    def _height(self) -> float:
        """From 0 up to 1 and back within the cycle, and 0 after it."""
        done = self.last_batch_iteration + 1
        if done <= self.steps_up:
            climbed, steps, stairs = done, self.steps_up, self.stairs_up
        else:
            climbed = max(0, self.steps_up + self.steps_down - done)
            steps, stairs = max(1, self.steps_down), self.stairs_down
        return climbed * stairs // steps / stairs if stairs > 0 else climbed / steps

    def _decay_intervals(self) -> float:
        beyond = max(0, self.last_batch_iteration + 1 - self.steps_up - self.steps_down)
        return beyond / self.decay_step_size if self.decay_step_size else 0.0


_SCHEDULES = {
    schedule.__name__: schedule
    for schedule in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}
VALID_LR_SCHEDULES = list(_SCHEDULES)


def build_scheduler(name: str, params: dict[str, Any], optimizer: Any) -> Any:
    """Build one of the five schedules, or else the one of that name in torch.optim.lr_scheduler."""
    section = load_config({"strict": True, "scheduler": {"type": name, "params": params}}).scheduler
    assert section is not None
    if problems := section.obstacles():
        raise ConfigError(" ".join(f"scheduler.{path}: {text}" for path, text in problems.items()))
    schedule = _SCHEDULES.get(section.type) or getattr(torch.optim.lr_scheduler, section.type)
    try:
        return schedule(optimizer, **section.params)
    except (TypeError, ValueError, KeyError) as error:
        raise ConfigError(f"scheduler.params do not suit {section.type}: {error}") from error
