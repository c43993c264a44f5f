"""All that a run is, and the update that takes it to its next step."""

from dataclasses import dataclass
from typing import Any

from zerocore.config import BatchSizes, Config
from zerocore.data import DataLoader
from zerocore.optim.hooks import stepping
from zerocore.parallel.mesh import Mesh
from zerocore.step.loss_scale import LossScaler
from zerocore.step.norm import global_norm
from zerocore.step.overflow import Precision, Verdict, overflow_policy
from zerocore.step.skips import SkipWatch
from zerocore.zero.disk.agreement import failing_together
from zerocore.zero.grads.accumulation import Accumulation
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import ShardOptimizer


@dataclass
class TrainState:
    """The engine's verbs change it, a checkpoint saves it, and reports read it."""

    model: ShardedModel
    batch_sizes: BatchSizes
    accumulation: Accumulation
    loss_scaler: LossScaler
    skip_watch: SkipWatch
    lr_scheduler: Any
    loader: DataLoader | None
    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0
    verdict: Verdict | None = None  # Of the last update.
    is_half_updated: bool = False  # Whether an interrupt has cut an update short.

    @property
    def config(self) -> Config:
        return self.model.config

    @property
    def mesh(self) -> Mesh:
        return self.model.mesh

    @property
    def optimizer(self) -> ShardOptimizer | None:
        """None if the engine only evaluates. A rebuild replaces it."""
        return self.model.optimizer

    def judge_step(self) -> Verdict:
        """Complete the gradients, and ask the overflow policy. Nothing else changes. Collective."""
        config = self.config
        self.model.complete_gradients()
        precision: Precision = (
            "fp16" if config.fp16.enabled else "bf16" if config.bf16.enabled else "fp32"
        )
        return overflow_policy(
            global_norm(self.model),
            self.loss_scaler.scale,
            config.gradient_clipping,
            precision,
            config.bf16.check_grad_overflow,
        )

    def finish_step(self, verdict: Verdict, samples: int) -> None:
        """Count the step, update if the verdict says so, and drop the gradients. Collective."""
        assert self.optimizer is not None
        self.verdict = verdict
        self.global_steps += 1
        self.global_samples += samples
        self.skipped_steps += not verdict.apply
        try:
            self.skip_watch.observe(verdict, self.model, self.global_steps)
            if verdict.apply:
                with stepping(self.optimizer, verdict.multiplier):
                    with failing_together(self.mesh.control("step"), self.model.uses_disk):
                        self.optimizer.update(verdict.multiplier)
                    self.model.note_update(self.model.used_fragments())
                    self.model.all_gather_params("step", overlap=True)
        except (KeyboardInterrupt, SystemExit):
            self.is_half_updated = True
            raise
        finally:
            self.model.reducer.clear()
