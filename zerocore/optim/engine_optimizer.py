"""What the script sees of the optimizer, and the hooks that guard its own."""

import copy
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch

from zerocore.errors import UnsupportedError, UsageError
from zerocore.log import warn_once
from zerocore.op_builder import SplitMaster
from zerocore.step.loss_scale import LossScaler
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import FragmentState, ShardOptimizer
from zerocore.zero.params import Fragment, lookup_trained

_STEP_THROUGH_ENGINE = (
    "The engine steps this optimizer, after it has reduced, checked and clipped the gradients. "
    "Call engine.step() in place of optimizer.step()."
)


def forbid_direct_load(*_: Any) -> None:
    """A hook for the script's own optimizer, whose state the engine has taken."""
    raise UsageError(
        "The engine holds this optimizer's state, in shards. Load it before `initialize`, or use "
        "engine.load_checkpoint or engine.optimizer.load_state_dict."
    )


def warn_of_empty_state(*_: Any) -> None:
    """A hook for the same optimizer's `state_dict`."""
    warn_once(
        "Your optimizer's state_dict() has no state, since the engine holds it in shards. "
        "Use engine.save_checkpoint or engine.optimizer.state_dict()."
    )


def forbid_direct_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A step hook that raises unless the optimizer has been lent fragments to work on."""
    if any(lookup_trained(p) for group in optimizer.param_groups for p in group["params"]):
        raise UsageError(_STEP_THROUGH_ENGINE)


class EngineOptimizer(torch.optim.Optimizer):
    """The optimizer that `initialize` returns. Schedulers may hold it, or the script's own."""

    def __init__(self, model: ShardedModel, loss_scaler: LossScaler) -> None:
        # No call to `super().__init__`, which would make parameter groups of its own.
        self._model = model
        self.optimizer = self._shards.source
        self.loss_scaler = loss_scaler
        self.overflow = False  # Whether the last step was skipped.

    param_groups = property(lambda self: self.optimizer.param_groups)  # type: ignore[assignment]
    defaults = property(lambda self: self.optimizer.defaults)  # type: ignore[assignment]
    loss_scale = cur_scale = property(lambda self: self.loss_scaler.scale)
    dynamic_loss_scale = property(lambda self: self.loss_scaler.dynamic)

    @property
    def _shards(self) -> ShardOptimizer:
        assert self._model.optimizer is not None
        return self._model.optimizer

    @property
    def state(self) -> Mapping[torch.Tensor, dict[str, Any]]:  # type: ignore[override]
        """The state of this rank's fragment of each parameter."""
        shards = self._shards
        states = {
            fragment.info.parameter: shards.snapshot(fragment)
            for fragment in shards.model.fragments()
        }
        return MappingProxyType({p: state.shared | state.elements for p, state in states.items()})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        raise UsageError(_STEP_THROUGH_ENGINE)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.reducer.zero_grad()

    def register_step_pre_hook(self, hook: Any) -> Any:
        raise UnsupportedError("Register step hooks on your own optimizer, before `initialize`.")

    register_step_post_hook = register_step_pre_hook

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The engine gives its parameters buckets at its next call. All ranks add the group."""
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the state. Only a checkpoint can move to other ranks."""
        shards = self._shards
        fragments = {
            fragment.info.name: _encode(fragment, shards.snapshot(fragment))
            for fragment in shards.model.fragments()
        }
        groups = group_settings(self.param_groups)
        return {"pieces": fragments, "shared": shards.shared_state(), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank, master weights included. Collective."""
        model, saved = self._model, state_dict.get("pieces", {})
        model.follow_changes()
        shards = self._shards
        for fragment in model.fragments():
            if saved.get(fragment.info.name, {}).get("range") != _range_of(fragment):
                raise UsageError(
                    f"This optimizer state does not hold this rank's part of {fragment.info.name}. "
                    "Use engine.save_checkpoint and engine.load_checkpoint, which reshard."
                )
        model.order.barrier("optimizer.load_state_dict")
        model.adopt_edits()
        shards.discard_pending()
        shards.load_shared_state(state_dict["shared"])
        for fragment in model.fragments():
            shards.restore(fragment, _decode(saved[fragment.info.name]))
            fragment.is_restored = True
        model.all_gather_params("optimizer.load_state_dict")
        for group, settings in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(settings)

    def __repr__(self) -> str:
        return f"EngineOptimizer({self.optimizer!r})"


def _encode(fragment: Fragment, state: FragmentState) -> dict[str, Any]:
    """Plain dicts, for `torch.load`. A split master stays so, since views take no memory."""
    master = state.stored_master
    return {
        "range": _range_of(fragment),
        "master": master._asdict() if isinstance(master, SplitMaster) else master,
        "elements": state.elements,
        "shared": state.shared,
    }


def _decode(saved: dict[str, Any]) -> FragmentState:
    master = (
        SplitMaster(**saved["master"]) if isinstance(saved["master"], dict) else saved["master"]
    )
    return FragmentState(master, *copy.deepcopy((saved["elements"], saved["shared"])))


def _range_of(fragment: Fragment) -> tuple[int, int]:
    return fragment.elements.start, fragment.elements.stop


def group_settings(param_groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups without their parameters."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in param_groups
    ]
