"""The gradients of parameters that are in none of the engine's groups, for a second optimizer.

They stay in autograd's `.grad` on each rank, and are averaged in place when the script looks. So a
script that has merely left a layer unfrozen sends nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zerocore.comm.collectives import Collectives
from zerocore.errors import RankMismatchError
from zerocore.torch_internals import get_grad, set_grad
from zerocore.zero.grads.attribute import claim, is_claimed_by
from zerocore.zero.grads.hooks import hookable, weakly
from zerocore.zero.grads.stand_in import Gradient, ShardedGradient
from zerocore.zero.params import ParamInfo, lookup, lookup_trained
from zerocore.zero.stage3.gathered import GatheredParameters
from zerocore.zero.stage3.sharded_param import drop_stand_in, is_sharded, set_stand_in

if TYPE_CHECKING:
    from zerocore.zero.grads.reducer import Reducer

_TOO_LARGE = (
    "Stage 3 keeps the gradients of parameters that are in none of the engine's groups only up to "
    "stage3_max_live_parameters. Freeze them, pass them to optimizer.add_param_group, or raise "
    "that key."
)


class UngroupedGradients:
    """Answers for their `.grad`, and lets another optimizer step them at stage 3."""

    def __init__(self, reducer: "Reducer", most_sharded: int) -> None:
        self.drops = 0  # How often the script has dropped a gradient since the last backward.
        self._reducer, self._most_sharded = reducer, most_sharded
        self._infos: dict[int, ParamInfo] = {}
        self._units: dict[ParamInfo, float] = {}  # What turns `.grad` into this rank's summand.
        self._lost: set[ParamInfo] = set()
        self._averaged_after = self._asked_after = 0  # Backward passes.
        self._fits: tuple[int, bool] | None = None  # As of a pass.
        self._undo, self._stepping = ExitStack(), ExitStack()

    def attach(self, infos: Sequence[ParamInfo], collectives: Collectives | None) -> None:
        """Answer for those of these parameters that no engine trains."""
        self._undo.close()
        for info in list(self._units):  # It may be about to join a group.
            self._convert(info, self._reducer.last_share / self._reducer.loss_scale.scale)
        self._collectives, self._lost = collectives, set()
        self._infos = {
            id(info.parameter): info
            for info in infos
            if (info.dtype.is_floating_point or info.dtype.is_complex)
            and not lookup_trained(info.parameter)
        }
        self._units, self._asked_after = {}, -1
        claim((info.parameter for info in self._infos.values()), self)
        for info in self._infos.values():
            with hookable(info.parameter) as parameter:
                self._undo.enter_context(
                    parameter.register_hook(weakly(self._arrive, id(parameter)))
                )
        if self._infos:
            self._undo.enter_context(register_optimizer_step_pre_hook(weakly(self._before_step)))
            self._undo.enter_context(register_optimizer_step_post_hook(weakly(self._after_step)))

    @property
    def is_unaveraged(self) -> bool:
        """Whether there has been a backward since the last average."""
        return bool(self._infos) and self._averaged_after != self._reducer.passes

    def keeps(self, parameter: torch.Tensor) -> bool:
        """Whether stage 3 has room for a gradient that has arrived. If not, it counts as lost."""
        if (info := self._infos.get(id(parameter))) is None:
            return False
        if self._fits is None or self._fits[0] != self._reducer.passes:
            wanted = (each for each in self._own() if each.parameter.requires_grad)
            numel = sum(each.numel for each in wanted if _reshards(each.parameter))
            self._fits = self._reducer.passes, numel <= self._most_sharded
        if not self._fits[1]:
            self._lost.add(info)
        return self._fits[1]

    def get(self, parameter: nn.Parameter) -> torch.Tensor | None:
        if (info := self._infos[id(parameter)]) in self._lost:
            like = torch.empty(info.shape, dtype=info.dtype, device="meta")
            return ShardedGradient.of(Gradient(info, None, why_gone=_TOO_LARGE), like)
        is_due = self.is_unaveraged and self._asked_after != self._reducer.passes
        if is_due and parameter.requires_grad:
            self._asked_after = self._reducer.passes
            self._reducer.visible.questions.reduce("average")
        with self._reducer.order.lock:
            if self.is_unaveraged:
                self._convert(info, 1.0)
            return get_grad(parameter)

    def set(self, parameter: nn.Parameter, value: torch.Tensor | None) -> None:
        info = self._infos[id(parameter)]
        if value is not None:
            self.get(parameter)  # So that the others are averaged first, and this one never twice.
        with self._reducer.order.lock:
            self.drops += value is None
            self._lost.discard(info)
            self._put(info, value)

    def zero_grad(self, parameter: nn.Parameter) -> None:
        """Gradients that the script has looked at are its own to drop, even in mid-window."""
        if not self.is_unaveraged or self._reducer.may_zero_grad():
            self.set(parameter, None)

    def tensors(self) -> Iterator[torch.Tensor]:
        """The gradients that this rank has."""
        return (each for info in self._own() if (each := get_grad(info.parameter)) is not None)

    def average(self, call: str) -> None:
        """Give each rank the average of all ranks' gradients. All call it in one round."""
        assert self._collectives is not None
        infos = list(self._own())
        own = {
            (hash(i.placement.ranks), i.name) for i in infos if get_grad(i.parameter) is not None
        }
        reports = self._reducer.order.channel.exchange(call, sorted(own)).values
        used = set().union(*(report for _, report in reports))
        for info in sorted(infos, key=lambda each: (each.placement.ranks, each.name)):
            if (hash(info.placement.ranks), info.name) in used:
                group = self._collectives.subgroup(info.placement.ranks)
                total = group.all_reduce(self._summand(info, group.device)).wait()
                # As a GradScaler does, have the optimizer skip what the loss scale has overflowed.
                is_skipped = self._reducer.loss_scale.is_active and not total.isfinite().all()
                self._put(info, None if is_skipped else total.to(info.dtype))
        self._averaged_after = self._reducer.passes

    def _summand(self, info: ParamInfo, device: torch.device) -> torch.Tensor:
        dtype = torch.promote_types(info.dtype, torch.float32)
        if (gradient := get_grad(info.parameter)) is None:
            return torch.zeros(info.shape, dtype=dtype, device=device)
        unit = self._units.get(info, self._reducer.last_share / self._reducer.loss_scale.scale)
        return (gradient.to_dense().to(dtype) * (unit / info.placement.divisor)).contiguous()

    def _put(self, info: ParamInfo, value: torch.Tensor | None) -> None:
        """Set a gradient that stands for the average."""
        if needs_shape := value is not None and is_sharded(info.parameter):
            set_stand_in(info.parameter)
        try:
            set_grad(info.parameter, value)
        finally:
            if needs_shape:
                drop_stand_in(info.parameter)
        self._units[info] = info.placement.divisor / len(info.placement.ranks)

    def _convert(self, info: ParamInfo, unit: float) -> None:
        old, self._units[info] = self._units.get(info, unit), unit
        if old != unit and (gradient := get_grad(info.parameter)) is not None:
            gradient.detach().mul_(old / unit)

    def _own(self) -> Iterator[ParamInfo]:
        return (info for info in self._infos.values() if is_claimed_by(info.parameter, self))

    def _arrive(self, key: int, gradient: torch.Tensor) -> None:
        """Autograd is about to add a gradient that carries this pass's factors."""
        if is_claimed_by((info := self._infos[key]).parameter, self):
            with self._reducer.order.lock:
                self._convert(
                    info, self._reducer.share_of_this_pass() / self._reducer.loss_scale.scale
                )
                self._averaged_after = self._asked_after = -1

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        listed = (each for group in optimizer.param_groups for each in group["params"])
        ours = [each for each in listed if is_claimed_by(each, self) and each.grad is not None]
        if ours and self.is_unaveraged and any(each.requires_grad for each in ours):
            raise RankMismatchError(
                f"{type(optimizer).__name__} would step {self._infos[id(ours[0])].name} on this "
                "rank's own gradient, since other ranks have gone on. Step it on all ranks, after "
                "equally many backward passes, or pass its parameters to optimizer.add_param_group."
            )
        if sharded := list(filter(is_sharded, ours)):
            first = self._reducer.order.ranks[0]
            self._stepping.enter_context(GatheredParameters(sharded, modifier_rank=first))

    def _after_step(self, *_: Any) -> None:
        self._stepping.close()


def _reshards(parameter: nn.Parameter) -> bool:
    return bool((fragment := lookup(parameter)) and fragment.bucket.plan.sharding.reshards)
