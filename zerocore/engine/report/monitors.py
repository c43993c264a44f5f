"""The `tensorboard`, `csv_monitor` and `wandb` sections."""

import csv
from pathlib import Path
from typing import Protocol

from zerocore.config import Config
from zerocore.config.sections import FileMonitorConfig, WandbConfig
from zerocore.errors import ConfigError
from zerocore.log import logger


class Monitor(Protocol):
    """Somewhere to record numbers against the count of samples."""

    def write(self, metrics: dict[str, float], samples: int) -> None: ...
    def close(self) -> None: ...


class CsvMonitor:
    """A file for each metric. A resumed run adds to them."""

    def __init__(self, section: FileMonitorConfig) -> None:
        self._folder = _make_folder(section)

    def write(self, metrics: dict[str, float], samples: int) -> None:
        for name, value in metrics.items():
            with (self._folder / f"{name.replace('/', '_')}.csv").open("a", newline="") as file:
                header = [] if file.tell() else [("step", name.rpartition("/")[2])]
                csv.writer(file).writerows([*header, (samples, value)])

    def close(self) -> None:
        """No file stays open."""


class TensorBoardMonitor:
    """An event file."""

    def __init__(self, section: FileMonitorConfig) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(_make_folder(section)))

    def write(self, metrics: dict[str, float], samples: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, samples)
        self._writer.flush()  # Few scripts call `destroy`, and a killed one cannot.

    def close(self) -> None:
        self._writer.close()


class WandbMonitor:
    """The script's run if it has started one, and otherwise a new run."""

    def __init__(self, section: WandbConfig) -> None:
        import wandb

        self._owns_run = wandb.run is None
        self._run = wandb.run or wandb.init(
            project=section.project, entity=section.team, group=section.group
        )
        # An axis of their own, since wandb drops what the script logs at a lower `step`.
        self._run.define_metric("Train/Samples/*", step_metric="Train/samples")
        self._own_names: set[str] = set()  # The script's, which get that axis too.

    def write(self, metrics: dict[str, float], samples: int) -> None:
        for name in metrics.keys() - self._own_names:
            if not name.startswith("Train/Samples/"):
                self._run.define_metric(name, step_metric="Train/samples")
                self._own_names.add(name)
        self._run.log({**metrics, "Train/samples": samples})

    def close(self) -> None:
        if self._owns_run:
            self._run.finish()


_KINDS = {"csv_monitor": CsvMonitor, "tensorboard": TensorBoardMonitor, "wandb": WandbMonitor}


def open_monitors(config: Config) -> dict[str, Monitor]:
    """Those that are switched on, by the name of their section."""
    monitors: dict[str, Monitor] = {}
    for name, kind in _KINDS.items():
        section = getattr(config, name)
        try:
            if section.enabled:
                monitors[name] = kind(section)
        except Exception as error:
            for monitor in monitors.values():
                monitor.close()
            is_missing = isinstance(error, ImportError)
            remedy = f"Run `pip install 'zerocore[{name}]'`" if is_missing else "Correct that"
            raise ConfigError(
                f"The {name} monitor cannot start: {error}. {remedy}, or set {name}.enabled to "
                "false."
            ) from error
    return monitors


def write_to(monitors: dict[str, Monitor], metrics: dict[str, float], samples: int) -> None:
    """One that fails is taken out, since a lost chart is not worth a lost run."""
    for name, monitor in list(monitors.items()):
        try:
            monitor.write(metrics, samples)
        except Exception as error:
            logger.warning("The %s monitor failed, and records no more: %s", name, error)
            del monitors[name]


def _make_folder(section: FileMonitorConfig) -> Path:
    folder = Path(section.output_path, section.job_name).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
