"""What tensors have in common whose elements are stored in another form or place."""

from typing import Any

from torch import Tensor


class StoredView(Tensor):
    """A tensor without memory, whose `__torch_dispatch__` fetches what each op needs."""

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.save` keeps all its tensors until the end, which the device may have no room for.
        return self.to("cpu", copy=True).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.clone()!r})"

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.clone().tolist()


def layout_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The arguments of `as_strided` that give this view."""
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def span_of(tensor: Tensor) -> range:
    """From its first element in its storage to its last."""
    shape, strides, first = layout_of(tensor)
    last = first + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return range(first, last + 1) if tensor.numel() else range(0)
