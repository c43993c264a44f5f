"""The `flops_profiler` section: counting the operations of one update."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from zerocore.engine.report.flops import FlopCount, count_parameters, show_number
from zerocore.log import logger
from zerocore.train_state import TrainState


class StepProfiler:
    """All ranks count, so that they run the same code. The first one reports."""

    def __init__(self, run: TrainState) -> None:
        self._run, self._settings = run, run.config.flops_profiler
        is_on = self._settings.enabled and run.optimizer is not None
        self._count = FlopCount(run.model.module) if is_on else None
        self._has_seen_backward = False
        self.flops_per_sample: float | None = None  # On this rank, for each of the global batch.

    def counting(self, is_backward: bool) -> AbstractContextManager[None]:
        """A block for the engine's forward or backward. Evaluation is not counted."""
        if self._count is None or torch.compiler.is_compiling():
            return nullcontext()
        if self._run.global_steps < self._settings.profile_step:
            return nullcontext()
        self._has_seen_backward |= is_backward
        return self._count.counting() if is_backward or torch.is_grad_enabled() else nullcontext()

    def after_update(self, samples: int) -> None:
        """Report, if this update was counted."""
        count, settings = self._count, self._settings
        if count is None or self._run.global_steps <= settings.profile_step:
            return
        self._count, forward = None, count.flops(count.model)
        if not forward:
            if self._run.mesh.rank == 0:
                logger.warning(
                    "flops_profiler saw no matrix product in a forward pass. It counts calls of "
                    "the engine itself, outside torch.compile."
                )
            return
        backward, how = count.total - forward, "counted"
        if not self._has_seen_backward:
            backward, how = round((2 + settings.recompute_fwd_factor) * forward), "estimated"
        self.flops_per_sample = (forward + backward) / max(samples, 1)
        if self._run.mesh.rank != 0:
            return
        lines = [
            f"FLOPs of step {self._run.global_steps} on the first of "
            f"{len(self._run.mesh.shard)} rank(s), with a global batch of {samples}",
            f"parameters: {count_parameters(count.model):,}",
            f"forward: {show_number(forward)}FLOP",
            f"backward: {show_number(backward)}FLOP ({how})",
            *count.tables(settings.module_depth, settings.top_modules, settings.detailed),
        ]
        try:
            write_profile(lines, settings.output_file)
        except OSError as error:  # A lost table is not worth a lost run.
            logger.warning("flops_profiler.output_file cannot be written: %s", error)
            write_profile(lines, None)


def write_profile(lines: list[str], output_file: str | None) -> None:
    """To the file, or without one to standard output."""
    if not output_file:
        print("\n".join(lines), flush=True)
        return
    path = Path(output_file).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, ""]))
