"""What is known of a run after an update, as a line of text and as named numbers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from zerocore.engine.report.flops import show_number
from zerocore.phases import Phase

# A rank is named once it has been this much slower than the median in so many reports in a row.
_SLOWER, _IN_A_ROW = 1.1, 3


@dataclass(frozen=True)
class Pace:
    """How fast a stretch of steps went on this rank."""

    samples_per_second: float
    step_milliseconds: float
    phase_milliseconds: dict[Phase, float]  # Per step. Empty without `wall_clock_breakdown`.
    flops_per_second: float | None = None  # Once `flops_profiler` has counted a step.

    def breakdown(self) -> str:
        """Where a step's time went. "other" is the script's own, such as loading data."""
        other = max(self.step_milliseconds - sum(self.phase_milliseconds.values()), 0.0)
        parts = [*self.phase_milliseconds.items(), ("other", other)]
        return " | ".join(f"{name} {milliseconds:.1f} ms" for name, milliseconds in parts)


@dataclass(frozen=True)
class Report:
    """The state of the job after one applied or skipped update."""

    step: int
    loss: float | None  # None if the script calls `loss.backward()` itself.
    learning_rates: list[float]
    norm: float | None
    loss_scale: float
    skipped_steps: int
    peak_memory: int  # In bytes, on the fullest rank.

    def line(self, pace: Pace) -> str:
        """The line of `steps_per_print`."""
        rates = dict.fromkeys(f"{rate:.3g}" for rate in self.learning_rates)
        rate = f"lr {', '.join(rates)} | " if rates else ""
        flops = pace.flops_per_second
        achieved = "" if flops is None else f"{show_number(flops)}FLOP/s per rank | "
        return (
            f"step {self.step} | loss {_number(self.loss)} | {rate}"
            f"norm {_number(self.norm)} | loss scale {self.loss_scale:.10g} | "
            f"skipped {self.skipped_steps} | {pace.samples_per_second:.1f} samples/s | {achieved}"
            f"peak memory {self.peak_memory / 2**30:.2f} GiB"
        )

    def metrics(self, pace: Pace) -> dict[str, float]:
        """The numbers for the monitors, under DeepSpeed's names where it has them."""
        values = {
            "train_loss": self.loss,
            "lr": next(iter(self.learning_rates), None),
            "loss_scale": self.loss_scale,
            "grad_norm": self.norm,
            "skipped_steps": self.skipped_steps,
            "samples_per_second": pace.samples_per_second,
            "flops_per_second": pace.flops_per_second,
            "peak_memory_gib": self.peak_memory / 2**30,
        }
        for name, milliseconds in pace.phase_milliseconds.items():
            values[f"elapsed_time_ms_{'step' if name == 'optimizer' else name}"] = milliseconds
        return {f"Train/Samples/{k}": value for k, value in values.items() if value is not None}


class SlowestRank:
    """Finds a rank that the others keep waiting for."""

    def __init__(self) -> None:
        self._rank: int | None = None
        self._reports = 0

    def judge(self, ranks: Sequence[int], busy: Sequence[float]) -> str | None:
        """A line that names it, from each rank's milliseconds outside communication."""
        longest, median = max(busy), statistics.median_low(busy)
        rank = ranks[busy.index(longest)] if longest > _SLOWER * median else None
        self._rank, self._reports = rank, self._reports + 1 if rank == self._rank else 1
        if rank is None or self._reports < _IN_A_ROW:
            return None
        return (
            f"rank {rank} was the slowest in the last {self._reports} reports: {longest:.1f} ms "
            f"outside communication, against a median of {median:.1f} ms"
        )


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"
