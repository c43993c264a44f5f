"""Writing a script's own metrics to the monitors, as (name, value, step) events."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from zerocore.compat.config import DeepSpeedMonitorConfig
from zerocore.config import Config
from zerocore.engine.report.monitors import open_monitors, write_to
from zerocore.engine.report.reporter import Reporter
from zerocore.log import is_first_rank


class MonitorMaster:
    """Monitors of the script's own. All ranks may write, and the first one's events count."""

    def __init__(self, monitor_config: DeepSpeedMonitorConfig) -> None:
        self.enabled = monitor_config.enabled
        is_first = dist.get_rank() == 0 if dist.is_initialized() else is_first_rank()
        self._monitors = open_monitors(monitor_config._section) if is_first else {}

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name, value, step in event_list if self._monitors else ():
            by_step[step][name] = float(value.detach() if hasattr(value, "detach") else value)
        for step, metrics in by_step.items():
            write_to(self._monitors, metrics, step)


class EngineMonitor(MonitorMaster):
    """`engine.monitor`, which writes where the engine does."""

    def __init__(self, settings: Config, reporter: Reporter) -> None:
        self.enabled = DeepSpeedMonitorConfig.of(settings).enabled
        self._monitors = reporter.monitors
