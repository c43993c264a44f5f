"""Rotary embeddings whose frequencies depend on the sequence's length, such as Phi-3's.

They take it from the greatest position that they are given. So each rank adds the whole sequence's
to its own, and drops the result for it.
"""

from typing import Any

import torch
from torch import Tensor, nn

_LAST = "_zerocore_last_position"


def attach(model: nn.Module) -> None:
    """Hook those of a text model."""
    for module in model.children():
        kinds = str(getattr(module, "rope_type", ""))  # One, or one for each type of layer.
        if "dynamic" in kinds or "longrope" in kinds:
            vars(module)[_LAST] = None
            module.register_forward_pre_hook(_add_last, with_kwargs=True)
            module.register_forward_hook(_drop_last)


def set_last_position(model: nn.Module, position: Tensor | None) -> None:
    """For the forward that begins. None if it has whole sequences."""
    for module in model.children():
        if _LAST in vars(module):
            vars(module)[_LAST] = position


def _add_last(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if (last := vars(module)[_LAST]) is None:
        return None

    def longer(positions: Tensor) -> Tensor:
        return torch.cat([positions, last.expand(len(positions), 1)], 1)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": longer(kwargs["position_ids"])}
    return (args[0], longer(args[1]), *args[2:]), kwargs


def _drop_last(module: nn.Module, args: Any, output: Any) -> Any:
    if vars(module)[_LAST] is None:
        return None
    return output[:, :-1] if torch.is_tensor(output) else tuple(each[:, :-1] for each in output)
