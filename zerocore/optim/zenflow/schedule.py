"""When ZenFlow selects and when a window closes. It counts applied steps only."""

from dataclasses import dataclass

from zerocore.config.zero import ZenFlowConfig
from zerocore.errors import ConfigError

LONGEST_AUTO_WINDOW = 16
_STEPS_WITHOUT_LOADER = 100
_SECTION = "zero_optimization.zenflow"


@dataclass
class Position:
    """How far training has come. It is equal on all ranks."""

    steps: int = 0
    next_selection: int = 0  # The value of `steps` from which one is due, once warm-up is over.
    window_length: int = 0
    has_pending_result: bool = False


def steps_between_selections(config: ZenFlowConfig, steps_per_epoch: int | None) -> int:
    """`select_interval` in steps. Its "auto" unit is the epoch, or the step without a loader."""
    strategy, interval = config.select_strategy, config.select_interval
    window = 1 if config.update_interval == "auto" else config.update_interval
    if strategy == "epoch" and steps_per_epoch is None:
        raise ConfigError(
            f'{_SECTION}.select_strategy is "epoch", but the engine has no loader of known '
            'length. Pass training_data to `initialize`, or use "step".'
        )
    if interval == "auto":
        return max(steps_per_epoch or _STEPS_WITHOUT_LOADER, window)
    steps = interval * (1 if strategy == "step" else steps_per_epoch or 1)
    if steps < window:
        raise ConfigError(
            f"{_SECTION}.select_interval is {interval}, which makes {steps} step(s) between "
            f"selections. Use at least update_interval, which is {window} steps."
        )
    return steps
