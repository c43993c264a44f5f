"""The config's Muon (Jordan et al., 2024): orthogonalised momentum for matrices, else Adam."""

import math
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from zerocore.op_builder import AdamSegment, ops_for
from zerocore.optim import newton_schulz
from zerocore.optim.adam import MOMENTS, adam_settings
from zerocore.optim.exchange import Exchange, Tensors, assign_owners, in_batches
from zerocore.optim.per_tensor import PerTensorOptimizer
from zerocore.zero.bucket import Bucket
from zerocore.zero.disk.slots import state_in_memory
from zerocore.zero.disk.view import edited_in_memory, in_memory
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import ShardOptimizer, writing_masters
from zerocore.zero.params import Fragment
from zerocore.zero.stage3.sharded_param import full_shape
from zerocore.zero.store import Tier

_LEFT_TO_ADAM = ("embed", "lm_head")


class Muon(PerTensorOptimizer):
    """It splits each group in two, as DeepSpeed does, by the shapes and names in `model`."""

    def __init__(
        self,
        params: ParamsT,
        model: nn.Module,
        lr: float | None = None,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        momentum: float = 0.95,
        ns_method: str = "gram",
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
    ) -> None:
        groups: list[Any] = list(params)
        self._model = weakref.ref(model)
        self._is_alone = len(groups) == 1 or not any(isinstance(g, dict) for g in groups)
        self._rates = {
            True: next(rate for rate in (muon_lr, lr, 0.02) if rate is not None),
            False: next(rate for rate in (adam_lr, lr, 3e-4) if rate is not None),
        }
        self._groups_given = 0
        defaults = {
            "lr": self._rates[True],
            "momentum": momentum,
            "ns_method": ns_method,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": adam_w_mode,
        }
        super().__init__(groups, defaults)
        self._is_alone = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given, model = param_group["params"], self._model()
        members = [given] if isinstance(given, torch.Tensor) else list(given)
        matrices = {
            id(parameter)
            for name, parameter in (model.named_parameters() if model else ())
            if len(full_shape(parameter)) >= 2
            and not parameter.is_complex()
            and not any(word in name.lower() for word in _LEFT_TO_ADAM)
        }
        prefix = "" if self._is_alone else f"{param_group.get('name', self._groups_given)}-"
        self._groups_given += 1
        for use_muon, name in ((True, "muon-params"), (False, "adam-params")):
            if half := [p for p in members if (id(p) in matrices) == use_muon]:
                split = {"params": half, "use_muon": use_muon, "name": prefix + name}
                super().add_param_group({"lr": self._rates[use_muon], **param_group, **split})

    def _update(self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        if group["use_muon"]:
            direction = _advance_momentum(state, grad, group, 1.0)
            direction = newton_schulz.orthogonalize(direction, group["ns_method"])
            _descend(param, direction, group, param.shape)
        else:
            segment = _advance_adam(state, param.view(-1), grad.reshape(-1))
            ops_for(param.device).adam([segment], adam_settings(group), 1.0)


class ShardMuon(ShardOptimizer):
    """The momentum and the step are element-wise, so they stay on the fragments.

    Only each matrix's direction travels: to its owner, and back once it is orthogonal.
    """

    def __init__(self, source: torch.optim.Optimizer, model: ShardedModel) -> None:
        super().__init__(source, model)
        matrices = [each for each in model.fragments() if self._group(each)["use_muon"]]

        def cost(fragment: Fragment) -> int:
            return newton_schulz.cost(fragment.info.shape, self._group(fragment)["ns_method"])

        self._exchange = Exchange(assign_owners(matrices, cost, {}), model.mesh.rank)

    def update(self, multiplier: float) -> None:
        buckets = [bucket for bucket in self.model.trained_buckets if bucket.grad_shard.used]
        with writing_masters(buckets):
            # All buckets go out before any work, or each would wait for its busiest owner.
            batches = [self._matrices(batch) for batch in in_batches(buckets)]
            wholes: Tensors = {}
            for batch in batches:
                wholes |= self._gather_directions(batch, multiplier)
            for fragment, flat in wholes.items():
                method = self._group(fragment)["ns_method"]
                matrix = flat.view(fragment.info.shape)
                matrix.copy_(newton_schulz.orthogonalize(matrix, method))
            self._step_adam(multiplier)
            for batch in batches:
                self._step_matrices(batch, {f: wholes.pop(f) for f in batch if f in wholes})

    def _group(self, fragment: Fragment) -> dict[str, Any]:
        return self.source.param_groups[fragment.info.group_index or 0]

    def _matrices(self, buckets: list[Bucket]) -> list[Fragment]:
        used = (each for bucket in buckets for each in bucket.used_fragments())
        return [each for each in used if each in self._exchange.owners]

    def _travel_dtype(self, fragment: Fragment) -> torch.dtype:
        is_on_host = self.model.device.type == "cpu"
        return fragment.bucket.plan.master_dtype if is_on_host else torch.bfloat16

    def _gather_directions(self, matrices: list[Fragment], multiplier: float) -> Tensors:
        parts = {}
        for each in matrices:
            grad = in_memory(each.grad).to(each.bucket.plan.master_dtype)
            with state_in_memory(each):
                direction = _advance_momentum(each.state, grad, self._group(each), multiplier)
            parts[each] = direction.to(self._travel_dtype(each))
        return self._exchange.gather(parts, self.model.device)

    def _step_matrices(self, matrices: list[Fragment], wholes: Tensors) -> None:
        device = self.model.device
        parts = {
            f: torch.empty(f.numel, dtype=self._travel_dtype(f), device=device) for f in matrices
        }
        self._exchange.scatter(wholes, parts)
        for each, part in parts.items():
            _descend(each.master, part.to(each.master.device), self._group(each), each.info.shape)

    def _step_adam(self, multiplier: float) -> None:
        for group, fragments in self.by_group(self.model.used_fragments()):
            if group["use_muon"] or not fragments:
                continue
            if self.model.optimizer_tier is Tier.DISK:
                for fragment in fragments:
                    _step_adam_on_disk(fragment, group, multiplier)
            else:
                segments = [_advance_adam(f.state, f.master, f.grad) for f in fragments]
                ops_for(segments[0].master.device).adam(segments, adam_settings(group), multiplier)


def _step_adam_on_disk(fragment: Fragment, group: dict[str, Any], multiplier: float) -> None:
    with state_in_memory(fragment), edited_in_memory(fragment.master) as master:
        segment = _advance_adam(fragment.state, master, in_memory(fragment.grad))
        ops_for(master.device).adam([segment], adam_settings(group), multiplier)


def _advance_momentum(
    state: dict[str, Any], grad: torch.Tensor, group: dict[str, Any], multiplier: float
) -> torch.Tensor:
    """Nesterov's direction, for `multiplier` times `grad`."""
    if not state:
        state["momentum_buffer"] = torch.zeros_like(grad)
    beta = group["momentum"]
    momentum = state["momentum_buffer"].mul_(beta).add_(grad, alpha=(1 - beta) * multiplier)
    return momentum.mul(beta).add_(grad, alpha=(1 - beta) * multiplier)


def _descend(
    weight: torch.Tensor, direction: torch.Tensor, group: dict[str, Any], shape: torch.Size
) -> None:
    _, rows, columns = newton_schulz.as_matrices(shape)
    rate = float(group["lr"])
    if group["weight_decay"]:
        weight.mul_(1 - rate * group["weight_decay"])
    weight.sub_(direction, alpha=rate * math.sqrt(max(1, rows / max(1, columns))))


def _advance_adam(state: dict[str, Any], master: torch.Tensor, grad: torch.Tensor) -> AdamSegment:
    if not state:
        state.update({key: torch.zeros_like(master) for key in MOMENTS}, step=0)
    state["step"] = int(state["step"]) + 1
    return AdamSegment(master, grad, state["exp_avg"], state["exp_avg_sq"], None, state["step"])
