"""What the engine needs from an optimizer, and what the script sees of it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from zerocore.errors import UnsupportedError, UsageError
from zerocore.log import warn_once
from zerocore.step.loss_scale import LossScaler
from zerocore.zero.bucket import Piece, piece_of
from zerocore.zero.model import ShardedModel

PENDING_MASTER = "zenflow.pending"
_HANDED_OVER = "_zerocore_state"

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
    """A step hook that raises unless the optimizer has been lent pieces to work on."""
    if any(piece_of(p) for group in optimizer.param_groups for p in group["params"]):
        raise UsageError(_STEP_THROUGH_ENGINE)


@dataclass
class PieceState:
    """All that an optimizer knows of one piece, in a form that does not depend on the cut."""

    master: torch.Tensor
    elements: dict[str, torch.Tensor]  # Flat, and as long as the piece.
    shared: dict[str, Any]  # Equal on all ranks: numbers, and tensors of any shape.


class ShardOptimizer(ABC):
    """Updates pieces. Its settings are in `source.param_groups`, and its state on the pieces.

    It never looks at norms or overflow: it is called only for a step that is to be applied.
    """

    def __init__(self, source: torch.optim.Optimizer, model: ShardedModel) -> None:
        self.source = source  # The script's own optimizer, or the one that the config describes.
        self.model = model
        model.optimizer = self
        inherited = vars(source).pop(_HANDED_OVER, {})
        for piece in model.pieces():
            if id(piece.entry.parameter) in inherited:
                old, saved = inherited.pop(id(piece.entry.parameter))
                whole = {key: old.assemble(value) for key, value in saved.elements.items()}
                self._adopt_state(piece, saved.shared | whole)
            elif state := source.state.pop(piece.entry.parameter, None):
                self._adopt_state(piece, state)

    @abstractmethod
    def update(self, multiplier: float) -> None:
        """Step each used piece on `multiplier` times its gradient, and write its weight."""

    def snapshot(self, piece: Piece) -> PieceState:
        """The piece's state now, without a word to other ranks. Its tensors may be live ones."""
        piece.adopt_weight_edits()
        elements = {key: v for key, v in piece.state.items() if piece.is_per_element(v)}
        shared = {key: value for key, value in piece.state.items() if key not in elements}
        return PieceState(piece.master, elements, shared)

    def restore(self, piece: Piece, state: PieceState) -> None:
        """Take over a state, with its tensors, and write this rank's part of the weights.

        No peer may be reading weights meanwhile, and `model.refresh_weights` must follow.
        """
        # A state that ZenFlow saved may hold an update which had not landed yet.
        piece.master.copy_(state.elements.get(PENDING_MASTER, state.master))
        piece.write_weight()
        elements = {key: value.to(piece.master.device) for key, value in state.elements.items()}
        merged = state.shared | elements
        piece.state = {key: merged[key] for key in merged if not key.startswith("zenflow.")}

    def write_state(self, piece: Piece, key: str, value: torch.Tensor) -> None:
        """Replace one of the `elements` of the piece's snapshot."""
        piece.state[key].copy_(value)

    def exported_master(self, piece: Piece) -> torch.Tensor:
        """The piece's master as it would be once all pending work had landed."""
        return self.snapshot(piece).master

    def shared_state(self) -> dict[str, Any]:
        """State that belongs to no piece. It is JSON, and equal on all ranks."""
        return {}

    def load_shared_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Begin a load: discard pending work, and take `state`, which may be empty."""

    def flush(self) -> None:  # noqa: B027
        """Land all pending work in the weights. Collective."""

    def hand_over(self, next_param_groups: object) -> None:
        """Leave the state to an engine that takes over, if it has the same optimizer."""
        self.flush()
        if next_param_groups is self.source.param_groups:
            pieces = self.model.pieces()
            state = {id(piece.entry.parameter): (piece, self.snapshot(piece)) for piece in pieces}
            setattr(self.source, _HANDED_OVER, state)

    def leave_device(self) -> None:  # noqa: B027
        """Move to the host what the optimizer keeps on the device, besides the pieces' state."""

    def holdings(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Its tensors besides the pieces': each with its category, and whether it is offloaded."""
        return iter(())

    def by_group(self, pieces: Iterable[Piece]) -> list[tuple[dict[str, Any], list[Piece]]]:
        """Each parameter group, with those of `pieces` that are in it."""
        members: list[list[Piece]] = [[] for _ in self.source.param_groups]
        for piece in pieces:
            members[piece.entry.group_index or 0].append(piece)
        return list(zip(self.source.param_groups, members, strict=True))

    def _adopt_state(self, piece: Piece, state: dict[str, Any]) -> None:
        """Keep this rank's part of the state that the optimizer had before `initialize`."""
        tensors = [value for value in state.values() if torch.is_tensor(value) and value.ndim]
        if piece.entry.numel and any(not tensor.numel() for tensor in tensors):
            return  # It was made for a parameter that zero.Init had emptied.
        for key, value in state.items():
            if key.startswith("zenflow."):
                continue
            if key != "step" and torch.is_tensor(value) and value.shape == piece.entry.shape:
                value = torch.empty_like(piece.master).copy_(
                    piece.entry.flatten(value)[piece.elements]
                )
            piece.state[key] = value


class EngineOptimizer(torch.optim.Optimizer):
    """The optimizer that `initialize` returns. Schedulers may hold it, or the script's own."""

    def __init__(self, shards: ShardOptimizer, loss_scaler: LossScaler) -> None:
        # No call to `super().__init__`, which would make parameter groups of its own.
        self.optimizer = shards.source
        self.loss_scaler = loss_scaler
        self.overflow = False  # Whether the last step was skipped.
        self._shards = shards

    param_groups = property(lambda self: self.optimizer.param_groups)  # type: ignore[assignment]
    defaults = property(lambda self: self.optimizer.defaults)  # type: ignore[assignment]
    loss_scale = cur_scale = property(lambda self: self.loss_scaler.scale)
    dynamic_loss_scale = property(lambda self: self.loss_scaler.dynamic)

    @property
    def state(self) -> Mapping[torch.Tensor, dict[str, Any]]:  # type: ignore[override]
        """The state of this rank's flat piece of each parameter."""
        shards = self._shards
        states = {piece.entry.parameter: shards.snapshot(piece) for piece in shards.model.pieces()}
        return MappingProxyType({p: state.shared | state.elements for p, state in states.items()})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        raise UsageError(_STEP_THROUGH_ENGINE)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._shards.model.reducer.zero_grad()

    def register_step_pre_hook(self, hook: Any) -> Any:
        raise UnsupportedError("Register step hooks on your own optimizer, before `initialize`.")

    register_step_post_hook = register_step_pre_hook

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UnsupportedError(
            "add_param_group cannot follow `initialize`. Give the optimizer all its groups first, "
            "or add the group to your own optimizer and call `initialize` again."
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the state. Only a checkpoint can move to other ranks."""
        shards = self._shards
        pieces = {
            piece.entry.name: {"range": _range_of(piece), **vars(shards.snapshot(piece))}
            for piece in shards.model.pieces()
        }
        groups = group_settings(self.param_groups)
        return {"pieces": pieces, "shared": shards.shared_state(), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank, master weights included. Collective."""
        shards, model, saved = self._shards, self._shards.model, state_dict.get("pieces", {})
        for piece in model.pieces():
            if saved.get(piece.entry.name, {}).get("range") != _range_of(piece):
                raise UsageError(
                    f"This optimizer state does not hold this rank's part of {piece.entry.name}. "
                    "Use engine.save_checkpoint and engine.load_checkpoint, which reshard."
                )
        model.coordinator.meet("optimizer.load_state_dict")
        model.settle()
        shards.load_shared_state(state_dict["shared"])
        for piece in model.pieces():
            own = copy.deepcopy(saved[piece.entry.name])
            shards.restore(piece, PieceState(own["master"], own["elements"], own["shared"]))
        model.refresh_weights("optimizer.load_state_dict")
        for group, settings in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(settings)

    def __repr__(self) -> str:
        return f"EngineOptimizer({self.optimizer!r})"


def _range_of(piece: Piece) -> tuple[int, int]:
    return piece.elements.start, piece.elements.stop


def group_settings(param_groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups without their parameters."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in param_groups
    ]
