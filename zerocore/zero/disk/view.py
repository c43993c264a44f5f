"""A tensor whose elements are on the disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zerocore.errors import DiskError
from zerocore.torch_internals import tree_map_only, wrapper_tensor, written_arguments
from zerocore.zero.disk import failures
from zerocore.zero.disk.file import DiskFile, Extent, Read
from zerocore.zero.stored_view import StoredView, layout_of, span_of

_aten = torch.ops.aten
# These do not look at the elements of their first argument.
_BLIND = {
    *(_aten.copy_, _aten.fill_, _aten.zero_, _aten.empty_like, _aten.full_like, _aten.zeros_like),
    *(_aten.new_empty, _aten.new_full, _aten.new_zeros),
}
_NOT_BY_LAYOUT = {_aten._conj, _aten._neg_view}
_HOST, _ALL = torch.device("cpu"), slice(None)


class DiskView(StoredView):
    """Each op reads the elements that it needs, and writes them back if it changed them.

    So checkpoints, rebuilds and scripts treat the disk tier like host memory, a piece at a time.
    A training step moves whole ranges instead, and ahead of time.
    """

    extent: Extent
    loan: object  # Lives as long as any view of a `ds_tensor` does.

    @staticmethod
    def __new__(cls, extent: Extent, like: Tensor, loan: object = None) -> "DiskView":
        """The elements of `extent` that `like` has of its own storage."""
        with torch.inference_mode(False):
            view = wrapper_tensor(cls, *layout_of(like), like.dtype, _HOST)
        view.extent, view.loan = extent, loan
        return view

    @classmethod
    def empty(cls, numel: int, dtype: torch.dtype, folder: str) -> "DiskView":
        """A flat one in this process's file in `folder`, uninitialized."""
        extent = Extent(DiskFile.in_folder(folder), numel * dtype.itemsize)
        return cls(extent, torch.empty(numel, dtype=dtype, device="meta"))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = args, kwargs or {}
        if op.is_view and op.overloadpacket not in _NOT_BY_LAYOUT:
            # In inference mode, ops such as `to` come here before they have chosen to be a view.
            if (result := op.decompose(*args, **given[1])) is not NotImplemented:
                return result
            source = args[0]
            numel = source.extent.nbytes // source.itemsize
            shapes = torch.empty(numel, dtype=source.dtype, device="meta")
            views = op(shapes.as_strided(*layout_of(source)), *args[1:], **given[1])
            return tree_map_only(Tensor, lambda like: cls(source.extent, like, source.loan), views)

        fetched: dict[int, Tensor] = {}

        def plain(view: DiskView) -> Tensor:
            if id(view) not in fetched:
                is_blind = op.overloadpacket in _BLIND and not any(a is view for a in args[1:])
                fetched[id(view)] = view._fetch(is_blind and view is args[0])
            return fetched[id(view)].as_strided(view.shape, view.stride())

        plain_args, plain_kwargs = tree_map_only(cls, plain, given)
        result = op(*plain_args, **plain_kwargs)
        written = written_arguments(op, *given), written_arguments(op, plain_args, plain_kwargs)
        for view, new in zip(*written, strict=True):
            if isinstance(view, cls):
                view.write(fetched[id(view)])
                result = view if result is new else result
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value.detach())

    def numpy(self, *, force: bool = False) -> Any:
        return self._fetch().as_strided(self.shape, self.stride()).numpy()

    def read(self, part: slice = _ALL, pinned: bool = False, ahead: bool = True) -> Read:
        """Start reading the bytes from its first element to its last, or a `part` of those."""
        span, width = span_of(self)[part], self.itemsize
        return self.extent.read(span.start * width, span.stop * width, pinned, ahead)

    def write(self, values: Tensor, start: int = 0) -> None:
        """Start writing elements of that range from a flat host tensor, which must not change."""
        if len(values):
            self.extent.write((span_of(self).start + start) * self.itemsize, values)

    def staged(self, pinned: bool = False) -> Tensor:
        """Uninitialized host memory for the range, which `write` need not copy."""
        nbytes = len(span_of(self)) * self.itemsize
        return self.extent.file.staging.empty(nbytes, pinned).view(self.dtype)

    def _fetch(self, is_blind: bool = False) -> Tensor:
        if not self.numel():
            return torch.empty(0, dtype=self.dtype, device=_HOST)
        if is_blind and self.is_contiguous():
            return self.staged()
        read = self.read(ahead=False)
        try:
            return read.finish().view(self.dtype)
        except DiskError:
            if not failures.are_put_off():
                raise
            return poisoned(read).view(self.dtype)


def poisoned(read: Read) -> Tensor:
    """The bytes of a failed read, made NaN in every floating-point dtype."""
    return read.octets.fill_(0xFF)


def in_memory(tensor: Tensor) -> Tensor:
    """A copy if it is on the disk, for code that takes its address."""
    return tensor.clone() if isinstance(tensor, DiskView) else tensor


@contextmanager
def edited_in_memory(tensor: Tensor) -> Iterator[Tensor]:
    """The same on the host, wherever it is, for a block that changes it."""
    yield (copy := in_memory(tensor).cpu())
    if copy is not tensor:
        tensor.copy_(copy)
