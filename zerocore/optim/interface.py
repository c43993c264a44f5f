"""What the engine needs from an optimizer, and what the script sees of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zerocore.errors import UnsupportedError, UsageError
from zerocore.step.loss_scale import LossScaler
from zerocore.zero.bucket import Piece, piece_of
from zerocore.zero.model import ShardedModel

_STEP_THROUGH_ENGINE = (
    "The engine steps this optimizer, after it has reduced, checked and clipped the gradients. "
    "Call engine.step() in place of optimizer.step()."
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
        for piece in model.pieces():
            if state := source.state.pop(piece.entry.parameter, None):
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
        piece.master.copy_(state.master)
        piece.write_weight()
        elements = {key: value.to(piece.master.device) for key, value in state.elements.items()}
        piece.state = {**state.shared, **elements}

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
    def state(self) -> dict[torch.Tensor, dict[str, Any]]:  # type: ignore[override]
        """The state of this rank's flat piece of each parameter."""
        return {piece.entry.parameter: piece.state for piece in self._shards.model.pieces()}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        raise UsageError(_STEP_THROUGH_ENGINE)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._shards.model.reducer.zero_grad()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UnsupportedError(
            "add_param_group cannot follow `initialize`. Give the optimizer all its groups first, "
            "or add the group to your own optimizer and call `initialize` again."
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the state. Only a checkpoint can move to other ranks."""
        pieces = {
            piece.entry.name: {
                "elements": (piece.elements.start, piece.elements.stop),
                "master": piece.master,
                "state": dict(piece.state),
            }
            for piece in self._shards.model.pieces()
        }
        return {"pieces": pieces, "param_groups": group_settings(self.param_groups)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned on this rank, in a job of the same shape."""
        saved = state_dict.get("pieces", {})
        pieces = list(self._shards.model.pieces())
        for piece in pieces:
            elements = (piece.elements.start, piece.elements.stop)
            if saved.get(piece.entry.name, {}).get("elements") != elements:
                raise UsageError(
                    f"This optimizer state does not hold this rank's part of {piece.entry.name}. "
                    "Use engine.save_checkpoint and engine.load_checkpoint, which reshard."
                )
        for piece in pieces:
            if piece.weight is not None:  # Otherwise the model's own state sets the master.
                piece.master.copy_(saved[piece.entry.name]["master"])
            piece.state.clear()
            for key, value in saved[piece.entry.name]["state"].items():
                if torch.is_tensor(value):
                    value = value.to(piece.master.device if value.ndim else value.device, copy=True)
                piece.state[key] = value
        for group, settings in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(settings)

    def __repr__(self) -> str:
        return f"EngineOptimizer({self.optimizer!r})"


def group_settings(param_groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups without their parameters."""
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in param_groups
    ]
