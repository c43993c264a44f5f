"""When an engine reports, and to whom."""

import time
import weakref

import torch

from zerocore.accelerator import get_accelerator
from zerocore.comm.traffic import traffic
from zerocore.engine.report.monitors import Monitor, open_monitors, write_to
from zerocore.engine.report.profiler import StepProfiler
from zerocore.engine.report.progress import Pace, Report, SlowestRank
from zerocore.engine.report.throughput import ThroughputTimer
from zerocore.log import logger
from zerocore.parallel.mesh import world_control
from zerocore.phases import Phase, clock
from zerocore.train_state import TrainState


class Reporter:
    """Reports an engine's progress. Making one is collective over the whole job.

    A step that reports nothing costs no wait for the device and no message to another rank.
    """

    def __init__(self, run: TrainState) -> None:
        self._run = run
        trains = run.optimizer is not None
        self._is_timed = trains and run.config.wall_clock_breakdown
        self._steps_per_print = run.config.steps_per_print
        self.monitors: dict[str, Monitor] = {}
        self._is_monitored = self._start_monitors()
        self._losses: list[torch.Tensor] = []
        self._since_print = _Stopwatch(self._is_timed)
        self._slowest = SlowestRank()
        self.throughput, self.profiler = ThroughputTimer(), StepProfiler(run)
        self._since_asked = _Stopwatch(self._is_timed)
        self._recent_phases: dict[Phase, float] = {}
        if run.config.comms_logger.enabled:
            traffic.settings = run.config.comms_logger
        self._since_write = _Stopwatch(self._is_timed)
        clock.users += self._is_timed
        self._leave_clock = weakref.finalize(self, _leave_clock, self._is_timed)

    def note_loss(self, loss: torch.Tensor) -> None:
        """Called by `backward` with the detached share of the window's loss."""
        if self._is_reported(self._run.global_steps + 1):
            self._losses.append(loss.reshape(()))

    def after_update(self, samples: int) -> None:
        """Called by all ranks after each applied or skipped update."""
        run = self._run
        self.profiler.after_update(samples)
        for stopwatch in (self._since_print, self._since_write, self._since_asked):
            stopwatch.count(samples)
        report = self._gather_report() if self._is_reported(run.global_steps) else None
        if run.global_steps % (self._steps_per_print or 1) == 0:
            self._print(report)
        if report and self.monitors:
            pace = self._since_write.lap(self.profiler.flops_per_sample)
            write_to(self.monitors, report.metrics(pace), run.global_samples)

    def recent_phases(self) -> dict[Phase, float]:
        """Milliseconds for each update since the last call, or its answer if there was none."""
        if self._since_asked.steps:
            self._recent_phases = self._since_asked.lap(None).phase_milliseconds
        return self._recent_phases

    def close(self) -> None:
        """Called by `destroy`."""
        self._leave_clock()
        if traffic.settings is self._run.config.comms_logger:
            traffic.settings = traffic.settings.model_copy(update={"enabled": False})
        while self.monitors:
            self.monitors.popitem()[1].close()

    def _start_monitors(self) -> bool:
        """Whether there are any. Only the first rank's sections count, and all ranks fail alike."""
        control = world_control("initialize")

        def start() -> bool:
            is_first = self._run.optimizer is not None and control.rank == 0
            self.monitors = open_monitors(self._run.config) if is_first else {}
            return bool(self.monitors)

        is_monitored = control.run_and_gather(start)[0]
        return is_monitored and self._run.mesh.shard[0] == 0

    def _is_reported(self, step: int) -> bool:
        every = self._steps_per_print
        return self._is_monitored or bool(every and step % every == 0)

    def _gather_report(self) -> Report:
        run = self._run
        loss = torch.stack(self._losses).float().sum().item() if self._losses else None
        self._losses.clear()
        mine = (loss, get_accelerator().max_memory_allocated())
        theirs = run.mesh.order.all_gather_object("step", mine).values()
        losses = [loss for loss, _ in theirs if loss is not None]
        has_norm = run.config.zero_optimization.compute_grad_norm
        return Report(
            step=run.global_steps,
            loss=sum(losses) / len(losses) if losses else None,
            learning_rates=[
                float(group["lr"])
                for group in run.model.param_groups
                if group.get("lr") is not None
            ],
            norm=run.verdict.norm if run.verdict and has_norm else None,
            loss_scale=run.loss_scaler.scale,
            skipped_steps=run.skipped_steps,
            peak_memory=max(memory for _, memory in theirs),
        )

    def _print(self, report: Report | None) -> None:
        pace = self._since_print.lap(self.profiler.flops_per_sample)
        order, slowest = self._run.mesh.order, None
        if self._is_timed:
            busy = pace.step_milliseconds - pace.phase_milliseconds["communication"]
            slowest = self._slowest.judge(order.ranks, order.all_gather_number("step", busy))
        if slowest and order.rank == order.ranks[0]:
            logger.info("step %d | %s", self._run.global_steps, slowest)
        if order.rank != 0:
            return
        if report and self._steps_per_print:
            logger.info(report.line(pace))
        if self._is_timed:
            logger.info("step %d | %s", self._run.global_steps, pace.breakdown())


class _Stopwatch:
    """Measures the steps from one `lap` to the next."""

    def __init__(self, is_timed: bool) -> None:
        self._read_phases = clock.read if is_timed else dict
        self.steps = self._samples = 0
        self._phases, self._time = self._read_phases(), time.perf_counter()

    def count(self, samples: int) -> None:
        self.steps += 1
        self._samples += samples

    def lap(self, flops_per_sample: float | None) -> Pace:
        phases, now = self._read_phases(), time.perf_counter()
        seconds, steps = now - self._time, self.steps
        by_phase = {name: (total - self._phases[name]) / steps for name, total in phases.items()}
        rate = self._samples / seconds
        pace = Pace(
            rate, 1000 * seconds / steps, by_phase, flops_per_sample and flops_per_sample * rate
        )
        self.steps = self._samples = 0
        self._phases, self._time = phases, now
        return pace


def _leave_clock(was_using: bool) -> None:
    clock.users -= was_using
