"""Running a call again in backward, in place of keeping its activations.

Note [Replaying]
----------------
torch's checkpoint restores the random state and autocast, and assumes that the call changes
nothing else. Real blocks do: they append to a KV cache, update BatchNorm's statistics, or work on
their input in place. So the first run gets the real objects, and the second gets copies of them as
they were. Copying every tensor would undo the saving, so a block's first call finds out which ones
it changes.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from zerocore.errors import UsageError
from zerocore.recompute.kv_cache import is_cache
from zerocore.torch_internals import tree_map

#: The storages that `cpu_checkpointing` has filled and backward still needs.
host_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# An input that many blocks share, such as an encoder's output, goes to the host once.
_host_copies = WeakIdKeyDictionary()


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in host memory, which only later work on the same stream may read."""
    version, earlier = _host_copies.get(tensor, (None, None))
    if version == tensor._version and (host := earlier()) is not None:
        return host
    host = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
    host_storages.add(host.untyped_storage())
    _host_copies[tensor] = (tensor._version, weakref.ref(host))
    return host.copy_(tensor.detach(), non_blocking=True)


def unpack_from_host(packed: tuple[torch.Tensor, torch.device]) -> torch.Tensor:
    """A saved tensor, on the device that it came from."""
    return packed[0].to(packed[1], non_blocking=True)


class Replayer:
    """Checkpoints the calls of one block or function; see Note [Replaying]."""

    def __init__(self, name: str, module: nn.Module | None, on_host: bool) -> None:
        self.name = name
        self._module = module
        self._on_host = on_host
        self._changed: set[Hashable] | None = None  # Inputs and buffers; None until the first call.

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`function(*args, **kwargs)`, with its activations dropped until backward."""
        inputs: dict[int, _Kept] = {}

        def keep(tensor: torch.Tensor) -> _Kept:
            if id(tensor) not in inputs:  # Attention asks whether `query is key`.
                inputs[id(tensor)] = _Kept(tensor, self._may_change(len(inputs)), self._on_host)
            return inputs[id(tensor)]

        arguments = _map_leaves(keep, is_activation, (args, kwargs))
        buffers = {key: _Kept(each, self._may_change(key)) for key, each in self._buffers().items()}
        first_call = [(args, kwargs)]

        def run(*_: torch.Tensor) -> Any:
            if first_call:
                real_args, real_kwargs = first_call.pop()
                return function(*real_args, **real_kwargs)
            values = {kept: kept.restore(self.name) for kept in inputs.values()}
            old_args, old_kwargs = _map_leaves(values.__getitem__, _is_kept, arguments)
            with _swapped({key: kept.restore(self.name) for key, kept in buffers.items()}):
                return function(*old_args, **old_kwargs)

        # From these torch learns whose random state and autocast to restore.
        devices = {kept.device for kept in inputs.values()} | self._weight_devices()
        output = checkpoint(run, *(torch.empty(0, device=d) for d in devices), use_reentrant=False)

        changed: set[Hashable] = set()
        for index, kept in enumerate(inputs.values()):
            if kept.is_stale:
                changed.add(index)
            kept.end_call(kept.is_stale)
        for (owner, name), kept in list(buffers.items()):
            # The kernel that updates running statistics leaves their version as it is.
            tracks = owner.training and getattr(owner, "track_running_stats", False)
            if tracks or kept.is_stale or owner._buffers[name] is not kept.original:
                changed.add((owner, name))
                kept.end_call(is_changed=True, any_value_will_do=True)
            else:
                del buffers[owner, name]
        self._changed = changed | (self._changed or set())
        return output

    def _may_change(self, key: Hashable) -> bool:
        return self._changed is None or key in self._changed

    def _buffers(self) -> dict[tuple[nn.Module, str], torch.Tensor]:
        return {
            (owner, name): buffer
            for owner in (self._module.modules() if self._module is not None else ())
            for name, buffer in owner._buffers.items()
            if buffer is not None
        }

    def _weight_devices(self) -> set[torch.device]:
        first = None if self._module is None else next(self._module.parameters(), None)
        return set() if first is None else {first.device}


class _Kept:
    """A tensor's value before a call."""

    def __init__(self, tensor: torch.Tensor, may_change: bool, on_host: bool = False) -> None:
        self.original: torch.Tensor | None = tensor  # Until `end_call`.
        self.device = tensor.device
        self._requires_grad = tensor.requires_grad
        self._version = _version_of(tensor)
        self._is_changed = False
        # What has no gradient is mostly a mask or a table, which stays on the device anyway.
        self._is_on_host = on_host and tensor.requires_grad and tensor.layout == torch.strided
        self._value = copy_to_host(tensor) if self._is_on_host else tensor.detach()
        self._backup = self._value.clone() if may_change and not self._is_on_host else None

    @property
    def is_stale(self) -> bool:
        """Whether the original has been changed in place."""
        return self.original is not None and _version_of(self.original) != self._version

    def end_call(self, is_changed: bool, any_value_will_do: bool = False) -> None:
        """Let go of the original, and of the backup unless the call has made it necessary."""
        if is_changed and self._backup is not None:
            self._value, self._version = self._backup, _version_of(self._backup)
        elif any_value_will_do:
            self._value = self._value.clone()
            self._version = _version_of(self._value)
        self._is_changed, self.original, self._backup = is_changed, None, None

    def restore(self, block: str) -> torch.Tensor:
        if not self._is_on_host and _version_of(self._value) != self._version:
            raise UsageError(
                f"{block} cannot be recomputed: its input of shape {list(self._value.shape)} was "
                "changed in place. Write `x = x + y` for `x += y`, or leave the block out with "
                "activation_checkpointing.modules."
            )
        value = self._value.to(self.device, non_blocking=True, copy=self._is_on_host)
        value = value.detach().requires_grad_(self._requires_grad)
        return value.clone() if self._is_changed else value


@contextmanager
def _swapped(buffers: dict[tuple[nn.Module, str], torch.Tensor]) -> Iterator[None]:
    real = {(owner, name): owner._buffers[name] for owner, name in buffers}
    for (owner, name), value in buffers.items():
        owner._buffers[name] = value
    try:
        yield
    finally:
        for (owner, name), buffer in real.items():
            owner._buffers[name] = buffer


def _map_leaves(convert: Callable[[Any], Any], wanted: Callable[[Any], bool], tree: Any) -> Any:
    """A copy of nested containers and Hugging Face caches, with the wanted leaves converted."""

    def visit(leaf: Any) -> Any:  # If it named itself, the cycle would keep the tensors alive.
        if wanted(leaf):
            return convert(leaf)
        if is_cache(leaf):
            leaf = copy.copy(leaf)
            vars(leaf).update(_map_leaves(convert, wanted, vars(leaf)))
        return leaf

    return tree_map(visit, tree)


def is_activation(leaf: Any) -> bool:
    """Whether it is a tensor other than a parameter."""
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, nn.Parameter)


def _is_kept(leaf: Any) -> bool:
    return isinstance(leaf, _Kept)


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
