"""What the script sees of the optimizer."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from zerocore.errors import UsageError
from zerocore.op_builder import SplitMaster
from zerocore.step.loss_scale import LossScaler
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import FragmentState, ShardOptimizer
from zerocore.zero.params import Fragment


class Driver(Protocol):
    """The engine, which does what this optimizer is told to."""

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Move state to the host."""

    def reload_states(self, non_blocking: bool) -> None:
        """Bring it back."""

    def step_optimizer(self) -> None:
        """End a micro-batch, but leave the scheduler to the script."""


class EngineOptimizer(torch.optim.Optimizer):
    """The optimizer that `initialize` returns. Schedulers may hold it, or the script's own."""

    def __init__(self, model: ShardedModel, loss_scaler: LossScaler, engine: Driver) -> None:
        # No call to `super().__init__`, which would make parameter groups of its own.
        self._model, self._engine = model, engine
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
    def state(self) -> Any:
        """That of the script's optimizer, which has this rank's share."""
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    def __getattr__(self, name: str) -> Any:
        """What only the script's optimizer has, such as a schedule-free one's `eval`."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """As `engine.step`, but without the scheduler. Calling both makes one update."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._engine.step_optimizer()
        return loss

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """As the engine's."""
        self._engine.offload_states(*args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        """As the engine's."""
        self._engine.reload_states(non_blocking)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.reducer.zero_grad()

    def register_step_pre_hook(self, hook: Any) -> Any:
        return self.optimizer.register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        return self.optimizer.register_step_post_hook(hook)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The engine gives its parameters buckets at its next call. All ranks add the group."""
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the state. Only a checkpoint can move to other ranks."""
        shards = self._shards
        for param_copy in filter(None, (each.param_copy for each in shards.model.trained_buckets)):
            param_copy.adopt_edits()
        shards.adopt_state_edits()
        fragments = {each.info.name: _encode(shards, each) for each in shards.model.fragments()}
        groups = group_settings(self.param_groups)
        return {"pieces": fragments, "shared": shards.shared_state(), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank, master weights included. Collective."""
        if "state" in state_dict:  # It is in torch's form.
            self.optimizer.load_state_dict(state_dict)
            return
        model, saved = self._model, state_dict.get("pieces", {})
        model.follow_changes()
        shards = self._shards
        for fragment in model.fragments():
            piece = saved.get(fragment.info.name, {})
            if (piece.get("range"), piece.get("owner")) != _place_of(shards, fragment):
                raise UsageError(
                    f"This optimizer state does not hold this rank's part of {fragment.info.name}. "
                    "Use engine.save_checkpoint and engine.load_checkpoint, which reshard."
                )
        model.order.barrier("optimizer.load_state_dict")
        model.adopt_edits()
        shards.adopt_state_edits()
        shards.discard_pending()
        shards.load_shared_state(state_dict["shared"])
        for fragment in model.fragments():
            shards.restore(fragment, _decode(saved[fragment.info.name]))
            fragment.is_restored = True
        shards.show_state()
        model.all_gather_params("optimizer.load_state_dict")
        for group, settings in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(settings)

    def __repr__(self) -> str:
        return f"EngineOptimizer({self.optimizer!r})"


def _encode(shards: ShardOptimizer, fragment: Fragment) -> dict[str, Any]:
    """Plain dicts, for `torch.load`. A split master stays so, since views take no memory."""
    state = shards.snapshot(fragment)
    master, (elements, owner) = state.stored_master, _place_of(shards, fragment)
    return {
        "range": elements,
        "owner": owner,
        "master": master._asdict() if isinstance(master, SplitMaster) else master,
        "elements": state.elements,
        "shared": state.shared,
    }


def _decode(saved: dict[str, Any]) -> FragmentState:
    master = (
        SplitMaster(**saved["master"]) if isinstance(saved["master"], dict) else saved["master"]
    )
    return FragmentState(master, *copy.deepcopy((saved["elements"], saved["shared"])))


def _place_of(shards: ShardOptimizer, fragment: Fragment) -> tuple[tuple[int, int], int | None]:
    return (fragment.elements.start, fragment.elements.stop), shards.owner_of(fragment)


def group_settings(param_groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups without their parameters."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in param_groups
    ]
