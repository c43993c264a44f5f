"""What transformers computes with released parameters while it loads a model at stage 3."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from zerocore.zero import released
from zerocore.zero.gathered import GatheredParameters
from zerocore.zero.residency import residency
from zerocore.zero.weights import slot_of


def _on_whole_values(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The true result for parameters from `Init` that no engine has yet. All ranks call it."""
    tensors = list(filter(released.is_released, args))
    slots = map(slot_of, tensors)
    if not tensors or any(slot is None or slot.weights in residency.usages for slot in slots):
        return NotImplemented
    with GatheredParameters(tensors), torch.no_grad():
        return function(*args, **kwargs)


def _pad_by_nothing(tensor: torch.Tensor, pad: Sequence[int], **_: Any) -> Any:
    return NotImplemented if any(pad) else tensor


released.answers.update(
    # Decides whether to tie two weights that a checkpoint has both of, as FLAN-T5's does.
    equal=partial(_on_whole_values, torch.equal),
    # Follows the tying of a head that has a bias, as BERT's has.
    pad=_pad_by_nothing,
    # Runs on each read of a weight-normalized `weight`, as in wav2vec 2.0.
    _weight_norm=partial(_on_whole_values, torch._weight_norm),
)
