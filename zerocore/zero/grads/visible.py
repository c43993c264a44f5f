"""Showing reduced gradients as `parameter.grad` at stage 0, as DDP and DeepSpeed do."""

from collections.abc import Iterable

import torch

from zerocore.zero.params import Fragment


class VisibleGradients:
    """Lends the gradient shards to the script between backward and step."""

    def __init__(self) -> None:
        self._shown: dict[Fragment, torch.Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._shown)

    def show(self, fragments: Iterable[Fragment]) -> None:
        """Set each parameter's `.grad` to a view of its fragment."""
        for fragment in fragments:
            parameter = fragment.info.parameter
            self._shown[fragment] = view = fragment.info.unflatten(fragment.grad)
            if view.dtype != parameter.dtype:
                parameter.grad_dtype = None  # type: ignore[attr-defined]
            parameter.grad = view.detach()  # Its own object, whose `.data` may be set.

    def adopt_edits(self) -> None:
        """Follow the script where it has replaced a `.grad`, or set it to None."""
        for fragment, view in list(self._shown.items()):
            parameter = fragment.info.parameter
            if parameter.grad is None:
                view.zero_()
                fragment.bucket.grad_shard.used &= ~(1 << fragment.index)
                del self._shown[fragment]
            elif parameter.grad.data_ptr() != view.data_ptr():
                parameter.grad = view.copy_(parameter.grad.detach()).detach()

    def hide(self, *_: object) -> None:
        """Adopt the script's edits, and clear `.grad`."""
        self.adopt_edits()
        while self._shown:
            self._shown.popitem()[0].info.parameter.grad = None
