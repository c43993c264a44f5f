"""An 8-bit moment that reads and writes as an fp32 tensor, and takes no memory of its own."""

from typing import Any

import torch
from torch import Tensor

from zerocore.op_builder.quantized import Quantized
from zerocore.op_builder.rounding import BLOCK
from zerocore.torch_internals import tree_map_only, wrapper_tensor, written_arguments
from zerocore.zero.stored_view import StoredView, layout_of, span_of


class QuantizedView(StoredView):
    """Each op decodes the blocks that it needs, and encodes them again if it wrote to them.

    So checkpoints, rebuilds and scripts treat 8-bit state like any other, a piece at a time.
    """

    stored: Quantized

    @staticmethod
    def __new__(cls, stored: Quantized, like: Tensor | None = None) -> "QuantizedView":
        """All of `stored`, or the elements that `like` has of its own storage."""
        layout = ((len(stored.codes),), (1,), 0) if like is None else layout_of(like)
        view = wrapper_tensor(cls, *layout, torch.float32, stored.codes.device)
        view.stored = stored
        return view

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.is_view and op is not torch.ops.aten.view.dtype:
            source = args[0]
            shapes = torch.empty(len(source.stored.codes), dtype=torch.float32, device="meta")
            views = op(shapes.as_strided(*layout_of(source)), *args[1:], **kwargs or {})
            return tree_map_only(Tensor, lambda like: cls(source.stored, like), views)

        given = args, kwargs or {}
        plain = tree_map_only(cls, lambda view: view._decode()[0], given)
        result = op(*plain[0], **plain[1])
        written = written_arguments(op, *given), written_arguments(op, *plain)
        for view, new in zip(*written, strict=True):
            if isinstance(view, cls):  # Decoded again, since two views may share a block.
                own, values, blocks = view._decode()
                own.copy_(new)
                blocks.write(values)
        return result

    def _decode(self) -> tuple[Tensor, Tensor, Quantized]:
        """Its elements, as a view of the values of the blocks that it spans, and those blocks."""
        shape, strides, first = layout_of(self)
        stop = -(-span_of(self).stop // BLOCK) * BLOCK
        blocks = self.stored.cut(first - first % BLOCK, stop)
        values = blocks.decode()
        return values.as_strided(shape, strides, first % BLOCK), values, blocks
