"""Keeping the model's registered buffers equal on the ranks that share its parameters.

Note [Shared buffers]
---------------------
A buffer takes the first rank's value when the engine first sees it. A persistent one does so again
at each update before which some rank has changed it. The barrier in `step` carries a digest of each
rank's changes. So constant buffers cost no message, and ranks that change the same ones need only
the broadcast.

Versions miss an edit through `.data`, and what a normalization kernel writes. So fingerprints are
compared too: the smallest buffers' at each update, and the rest, such as quantized
weights, at updates 1, 2, 4, 8 and so on. One that has changed unseen is sent at every later update.

A buffer whose shape changes, or differs between ranks, is a cache, and each rank keeps its own.
"""

import weakref
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

import torch
import xxhash
from torch import nn

from zerocore.comm.collectives import Collectives
from zerocore.parallel.placement import modules_with_local_buffers
from zerocore.zero.fingerprint import digests, fingerprint
from zerocore.zero.params import ParamInfo

_BROADCAST_BYTES = 2**26
# How many of the smallest are compared at each update, and their bytes in all.
_ALWAYS_COMPARED, _ALWAYS_COMPARED_BYTES = 64, 2**24


class _Sharing(Enum):
    """WHEN_CHANGED may become ALWAYS, and both may become NEVER."""

    WHEN_CHANGED = auto()
    ALWAYS = auto()
    NEVER = auto()


@dataclass(eq=False)
class _Buffer:
    """One name of one module. The script may assign other tensors to it."""

    owner: nn.Module
    attribute: str
    is_persistent: bool
    sharing: _Sharing = _Sharing.WHEN_CHANGED
    # These describe it as the last broadcast left it.
    shared: weakref.ref[torch.Tensor] | None = None
    shape: torch.Size | None = None
    version: tuple[int, int] | None = None
    fingerprint: torch.Tensor | None = None

    @property
    def tensor(self) -> torch.Tensor | None:
        return getattr(self.owner, self.attribute, None)

    def layout(self) -> str | None:
        """What must be alike on all ranks for a broadcast. None if there can be none."""
        tensor = self.tensor
        if self.sharing is _Sharing.NEVER or type(tensor) is not torch.Tensor:
            return None
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            return None
        if tensor.is_nested or self.shape not in (None, tensor.shape):
            return None
        return f"{tensor.dtype} {list(tensor.shape)} {list(_elements(tensor).shape)}"

    def is_due(self) -> bool:
        """Whether this rank wants it broadcast."""
        if self.sharing is _Sharing.NEVER or (tensor := self.tensor) is None:
            return False
        if self.shared is None or self.sharing is _Sharing.ALWAYS:
            return True
        return (
            self.shared() is not tensor
            or self.version != _version(tensor)
            or (self.owner.training and vars(self.owner).get("track_running_stats", False))
        )

    def note_shared(self, tensor: torch.Tensor) -> None:
        self.shared, self.shape, self.fingerprint = weakref.ref(tensor), tensor.shape, None
        self.version = _version(tensor)
        if not self.is_persistent:
            self.sharing = _Sharing.NEVER


class SharedBuffers:
    """The buffers of one engine's model; see Note [Shared buffers]."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._shared_parameters: set[int] = set()
        self._by_module: dict[nn.Module, dict[str, _Buffer]] = {}  # Has all the model's modules.
        self._by_name: dict[str, _Buffer] = {}
        self._members: list[int] = []
        self._due: dict[str, str | None] = {}  # Their layouts, from a digest to its broadcast.
        self._updates = 0

    def adopt(self, infos: Sequence[ParamInfo], group: Collectives, call: str) -> None:
        """Give new buffers the first rank's values, once the buckets are built. Collective."""
        self._shared_parameters = {id(i.parameter) for i in infos if not i.placement.is_local}
        if not group.is_alone:
            self._find_buffers()
            proposals = group.order.all_gather_number(call, self._propose(only_new=True))
            self._broadcast(group, call, are_alike=min(proposals) == max(proposals))
            self._take_fingerprints()

    def digest(self) -> float:
        """A number that stands for the buffers that this rank has changed since the last update."""
        if not self._by_module:  # This rank is alone.
            return 0.0
        if self._members != self._current_members():
            self._find_buffers()
        self._updates += 1
        self._find_unseen_changes()
        return self._propose(only_new=False)

    def share_changes(self, group: Collectives, call: str, are_alike: bool) -> None:
        """Broadcast what any rank has changed. `are_alike` is about their `digest`. Collective."""
        self._broadcast(group, call, are_alike)
        self._take_fingerprints()

    def _current_members(self) -> list[int]:
        """Each module's children, and how many buffers it has. It is quick."""
        members: list[int] = []
        for module in self._by_module:
            members += len(module._buffers), *map(id, module._modules.values())
        return members

    def _find_buffers(self) -> None:
        known, self._by_module, self._by_name = self._by_module, {}, {}
        local = modules_with_local_buffers(self._model)
        for path, module in self._model.named_modules():
            self._by_module[module] = buffers = known.get(module, {})
            for attribute in module._buffers.keys():  # noqa: SIM118  # TorchScript's is no dict.
                if attribute not in buffers:
                    is_persistent = attribute not in module._non_persistent_buffers_set
                    buffer = buffers[attribute] = _Buffer(module, attribute, is_persistent)
                    is_late = module in known or buffer.tensor is None  # A forward makes it.
                    is_cache = is_late and not is_persistent
                    if is_cache or module in local or self._has_only_own_parameters(module):
                        buffer.sharing = _Sharing.NEVER
                self._by_name[f"{path}.{attribute}"] = buffers[attribute]
        self._members = self._current_members()

    def _has_only_own_parameters(self, module: nn.Module) -> bool:
        """As has a module whose parameters were marked one by one, or a teacher added later."""
        ids = set(map(id, module.parameters()))
        return bool(ids) and ids.isdisjoint(self._shared_parameters)

    def _propose(self, only_new: bool) -> float:
        self._due = {
            name: buffer.layout()
            for name, buffer in self._by_name.items()
            if buffer.is_due() and not (only_new and buffer.shared)
        }
        text = repr(sorted(self._due.items()))
        return float(xxhash.xxh32_intdigest(text.encode())) if self._due else 0.0

    def _broadcast(self, group: Collectives, call: str, are_alike: bool) -> None:
        layouts = self._due if are_alike else self._agree(group, call)
        by_dtype = defaultdict(list)
        for name in sorted(layouts):
            if (buffer := self._by_name.get(name)) is None:
                continue
            if layouts[name] is None or (tensor := buffer.tensor) is None:
                buffer.sharing = _Sharing.NEVER
            else:
                by_dtype[tensor.dtype].append(_elements(tensor))
                buffer.note_shared(tensor)
        with torch.inference_mode():  # A cache may have been made in that mode.
            for tensors in by_dtype.values():
                for batch in _batches(tensors):
                    _broadcast_together(batch, group)

    def _agree(self, group: Collectives, call: str) -> dict[str, str | None]:
        """The buffers that are due on any rank, each with its layout if all have the same."""
        exchange = group.order.all_gather_object
        names = sorted(set().union(*exchange(call, sorted(self._due)).values()))
        own = [self._by_name[name].layout() if name in self._by_name else None for name in names]
        by_name = zip(names, zip(*exchange(call, own).values(), strict=True), strict=True)
        return {name: each[0] if len(set(each)) == 1 else None for name, each in by_name}

    def _unchanged(self) -> list[tuple[_Buffer, torch.Tensor]]:
        """Those that seem so, and that this update is to compare."""
        pairs = [
            (buffer, tensor)
            for buffer in self._by_name.values()
            if buffer.sharing is not _Sharing.NEVER
            if (tensor := buffer.tensor) is not None and not buffer.is_due()
        ]
        if self._updates.bit_count() <= 1:
            return pairs
        pairs.sort(key=lambda pair: pair[1].nbytes)
        totals = list(accumulate(tensor.nbytes for _, tensor in pairs))
        return pairs[: min(bisect(totals, _ALWAYS_COMPARED_BYTES), _ALWAYS_COMPARED)]

    def _take_fingerprints(self) -> None:
        for buffer, tensor in self._unchanged():
            if buffer.fingerprint is None:
                buffer.fingerprint = fingerprint(_elements(tensor))

    def _find_unseen_changes(self) -> None:
        pairs = [pair for pair in self._unchanged() if pair[0].fingerprint is not None]
        before = digests([buffer.fingerprint for buffer, _ in pairs])  # type: ignore[misc]
        now = digests([fingerprint(_elements(tensor)) for _, tensor in pairs])
        for (buffer, _), old, new in zip(pairs, before, now, strict=True):
            if old != new:
                buffer.sharing = _Sharing.ALWAYS


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    """With the address, which shows an assignment to `.data`."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """A view without the repeats of `expand`. Writing to it leaves the tensor's version alone."""
    return tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Runs of up to `_BROADCAST_BYTES`. A larger tensor is alone."""
    batch: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if batch and size + tensor.nbytes > _BROADCAST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(tensor)
        size += tensor.nbytes
    yield batch


def _broadcast_together(tensors: list[torch.Tensor], group: Collectives) -> None:
    flat = torch.cat([tensor.reshape(-1).to(group.device) for tensor in tensors])
    group.broadcast(flat, group.ranks[0])
    if group.index:
        parts = flat.split([tensor.numel() for tensor in tensors])
        values = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
        torch._foreach_copy_(tensors, values)
