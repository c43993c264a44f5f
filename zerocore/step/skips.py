"""Explaining steps with Inf or NaN gradients, and ending a run that has only those."""

from collections import defaultdict
from dataclasses import dataclass

from zerocore.comm.world import name_ranks
from zerocore.errors import NonFiniteGradientError
from zerocore.log import is_first_rank, logger
from zerocore.step.loss_scale import LossScaler
from zerocore.step.overflow import Verdict
from zerocore.zero.model import ShardedModel

_MOST_NAMES = 5


@dataclass
class SkipWatch:
    """Follows the verdicts: moves the loss scale, warns of skips, and raises when they persist."""

    scaler: LossScaler
    max_consecutive: int  # 0: never raise.
    stop_at_minimum_scale: bool
    consecutive: int = 0
    _warned_of_opt_out: bool = False

    def observe(self, verdict: Verdict, model: ShardedModel, step: int) -> None:
        """Call on all ranks after each verdict, while the gradients are still there."""
        old_scale, exhausted = self.scaler.scale, self.scaler.is_exhausted
        self.scaler.update(overflow=not verdict.apply)
        if verdict.apply:
            self.consecutive = 0
            if not verdict.finite and not self._warned_of_opt_out:
                self._warned_of_opt_out = True
                _warn(
                    f"Step {step} was applied, unclipped, with {_find_culprits(model)}, because "
                    "bf16.check_grad_overflow is false. This warning is not repeated."
                )
            return

        culprits = _find_culprits(model)
        lowered = self.scaler.scale < old_scale
        self.consecutive += not lowered
        if exhausted and self.stop_at_minimum_scale:
            raise NonFiniteGradientError(
                f"Step {step} has {culprits}, and the loss scale is at its minimum, "
                f"{old_scale:g}. Lower the learning rate or fp16.min_loss_scale, or use bf16."
            )
        if 0 < self.max_consecutive <= self.consecutive:
            raise NonFiniteGradientError(
                f"{self.consecutive} steps in a row were skipped; step {step} has {culprits}. "
                "Check the data and the learning rate, or raise max_consecutive_skips."
            )
        change = f" The loss scale goes from {old_scale:g} to {self.scaler.scale:g}."
        _warn(f"Step {step} was skipped: {culprits}.{change if lowered else ''}")


def _warn(message: str) -> None:
    if is_first_rank():
        logger.warning(message)


def _find_culprits(model: ShardedModel) -> str:
    """Name the parameters whose gradient is not finite, and the ranks that it came from."""
    held = [p.info.name for p in model.used_fragments() if not p.grad.isfinite().all()]
    sent = [
        info.name
        for bucket in model.trained_buckets
        if bucket.grad_shard.sent_non_finite()
        for info in bucket.plan.infos
    ]
    reports = model.mesh.control("step").all_gather_object((held, set(sent)))

    holders = defaultdict(list)
    for rank, (names, _) in reports.items():
        for name in names:
            holders[name].append(rank)
    described = []
    for name in list(holders)[:_MOST_NAMES]:
        # No rank sent it if the sum overflowed, or if the gradient was edited afterwards.
        senders = [rank for rank, (_, names) in reports.items() if name in names]
        place = f"from {name_ranks(senders)}" if senders else f"on {name_ranks(holders[name])}"
        described.append(f"{name} ({place})")
    if len(holders) > _MOST_NAMES:
        described.append(f"{len(holders) - _MOST_NAMES} more")
    return f"Inf or NaN in the gradient of {', '.join(described) or 'the model as a whole'}"
