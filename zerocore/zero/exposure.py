"""Showing reduced gradients as `parameter.grad` at stage 0, as DDP and DeepSpeed do."""

from collections.abc import Sequence

import torch

from zerocore.zero.bucket import Bucket, Piece


class Exposure:
    """Lends the gradient shards to the script between backward and step."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._shown: dict[Piece, torch.Tensor] = {}
        # Before another backward adds to `.grad`, which would count the shard twice.
        self._handles = [
            piece.entry.parameter.register_hook(lambda _: self.take_back())
            for bucket in buckets
            for piece in bucket.pieces
        ]

    def show(self) -> None:
        """Set each used parameter's `.grad` to a view of its shard."""
        for bucket in self._buckets:
            for piece in bucket.used_pieces():
                parameter = piece.entry.parameter
                self._shown[piece] = view = piece.entry.unflatten(piece.gradient)
                if view.dtype != parameter.dtype:
                    parameter.grad_dtype = None  # type: ignore[attr-defined]
                parameter.grad = view.detach()  # Its own object, whose `.data` may be set.

    def absorb(self) -> None:
        """Follow the script where it has replaced a `.grad`, or set it to None."""
        for piece, view in list(self._shown.items()):
            parameter = piece.entry.parameter
            if parameter.grad is None:
                view.zero_()
                piece.bucket.used &= ~(1 << piece.index)
                del self._shown[piece]
            elif parameter.grad.data_ptr() != view.data_ptr():
                parameter.grad = view.copy_(parameter.grad.detach()).detach()

    def take_back(self) -> None:
        """Absorb the script's changes, and clear `.grad`."""
        self.absorb()
        while self._shown:
            self._shown.popitem()[0].entry.parameter.grad = None

    def close(self) -> None:
        """Remove the hooks."""
        self.take_back()
        for handle in self._handles:
            handle.remove()
