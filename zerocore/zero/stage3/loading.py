"""What transformers computes with sharded parameters while it loads a model at stage 3."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from zerocore.torch_internals import weight_norm
from zerocore.zero.params import lookup


def _on_full_values(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The true result for parameters from `Init` that no engine has yet. All ranks call it."""
    fragments = [lookup(each) for each in args]
    if not any(fragments) or any(each and each.bucket.model for each in fragments):
        return NotImplemented
    values = [
        fragment.bucket.read(fragment.index).to(each.dtype) if fragment else each
        for each, fragment in zip(args, fragments, strict=True)
    ]
    with torch.no_grad():
        return function(*values, **kwargs)


def _pad_by_nothing(tensor: torch.Tensor, pad: Sequence[int], **_: Any) -> Any:
    return NotImplemented if any(pad) else tensor


#: Functions that have an answer outside a pass too, by name. One may return NotImplemented.
ANSWERS: dict[str, Callable[..., Any]] = {
    # Decides whether to tie two weights that a checkpoint has both of, as FLAN-T5's does.
    "equal": partial(_on_full_values, torch.equal),
    # Follows the tying of a head that has a bias, as BERT's has.
    "pad": _pad_by_nothing,
    # Runs on each read of a weight-normalized `weight`, as in wav2vec 2.0.
    "_weight_norm": partial(_on_full_values, weight_norm),
}
