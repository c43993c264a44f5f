"""Deciding when stage 3 weights are gathered, prefetched and released.

Forward: weights stay until the module call that needed them returns. Backward: autograd asks for
each saved weight as it needs it (Note [Saved weights]), and the two most recent units stay.

Note [Saved weights]
--------------------
During a hooked call, a saved-tensor hook replaces each view of a gathered buffer with a note of
where it was, and backward gathers again on reading the note. So it does not matter how a block
hands back its results: in a dataclass, on an attribute, or in a global.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from zerocore.comm.coordinator import Coordinator
from zerocore.errors import UsageError
from zerocore.zero import released
from zerocore.zero.backward import backward_pass
from zerocore.zero.sharded_weights import ShardedWeights
from zerocore.zero.weights import slot_of

UNITS_KEPT_IN_BACKWARD = 2
MOST_PREFETCHES = 2

_storage_id = torch._C._storage_address  # type: ignore[attr-defined]


@dataclass
class Usage:
    """How an engine uses one bucket's weights."""

    unit: object  # The same for buckets that are needed together.
    prefetch_numel: int  # How far to fetch ahead of this bucket; 0 for not at all.
    # The bucket that came next last time, in forward and in backward. Only a hint.
    successors: dict[bool, weakref.ref[ShardedWeights]] = field(default_factory=dict)


@dataclass
class _Frame:
    """A hooked module call that has not returned."""

    module: nn.Module
    unit: object
    held: list[ShardedWeights] = field(default_factory=list)
    saving: torch.autograd.graph.saved_tensors_hooks | None = None


class _SavedWeight(NamedTuple):
    weights: ShardedWeights
    dtype: torch.dtype
    view: tuple[Any, ...]  # Offset, shape and strides.


class Residency:
    """Tracks what is gathered, for all engines, since one model's forward may call another's."""

    def __init__(self) -> None:
        self.usages: weakref.WeakKeyDictionary[ShardedWeights, Usage] = weakref.WeakKeyDictionary()
        self._frames: list[_Frame] = []
        self._held: set[ShardedWeights] = set()
        self._recent: dict[ShardedWeights, None] = {}  # Used in this backward, oldest first.
        self._in_graph: set[ShardedWeights] = set()  # Recent ones that must wait for a gradient.
        self._prefetched: set[ShardedWeights] = set()
        self._by_storage: dict[int, ShardedWeights] = {}
        self._last_bound: ShardedWeights | None = None
        self._coordinators: set[Coordinator] = set()  # Whose ranks may need this one in this pass.

    def is_open(self) -> bool:
        """Whether a pass is running, so that using a parameter gathers it."""
        return bool(self._frames) or backward_pass.is_running

    def supply(self, parameters: list[nn.Parameter]) -> None:
        """Gather parameters that are used outside the modules that own them."""
        for parameter in parameters:
            slot = slot_of(parameter)
            if slot is None or slot.weights not in self.usages:
                raise UsageError(
                    f"{parameter.ds_name} is sharded, but belongs to no engine. "  # type: ignore[attr-defined]
                    "Pass its model to zerocore.initialize, or build it outside zero.Init."
                )
            assert isinstance(slot.weights, ShardedWeights)
            if not self._frames:  # A recomputation outside any hook may save the parameter itself.
                self._in_graph.add(slot.weights)
            self.use(slot.weights)

    def enter(self, module: nn.Module, unit: object, needs: list[ShardedWeights]) -> None:
        """Begin a module call. If it is the call of `unit`, it keeps all of that unit's weights."""
        frame = _Frame(module, unit)
        self._frames.append(frame)
        if torch.is_grad_enabled():
            outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
            if outer is None or not isinstance(getattr(outer[0], "__self__", None), _Saver):
                saver = _Saver(self, outer)
                frame.saving = torch.autograd.graph.saved_tensors_hooks(saver.pack, saver.unpack)
                frame.saving.__enter__()
        for weights in needs:
            if weights not in self._held and not weights.is_all_pinned:
                self.use(weights)

    def leave(self, module: nn.Module) -> None:
        """End a module call, and any inside it that an interrupt cut short."""
        if not any(frame.module is module for frame in self._frames):
            return  # An earlier hook raised before `enter`.
        while self._pop_frame() is not module:
            pass
        if not self._frames and not backward_pass.is_running:
            for coordinator in sorted(self._end_pass(), key=lambda each: each.ranks):
                coordinator.pause(backward=False)

    def expect(self, coordinator: Coordinator) -> None:
        """Serve this coordinator's ranks at the end of the pass, even if this one needs nothing."""
        self._coordinators.add(coordinator)

    def use(self, weights: ShardedWeights) -> torch.Tensor:
        """The whole buffer, with the parameters bound to it."""
        backward = backward_pass.is_running
        usage = self.usages[weights]
        if backward:
            backward_pass.join(self)
            self._keep_for_backward(weights)
        if self._frames and weights not in self._held:
            owner = next((f for f in self._frames if f.unit is usage.unit), self._frames[-1])
            owner.held.append(weights)
            self._held.add(weights)
        is_new = weights.whole is None
        if is_new:
            weights.bind(backward)
        assert weights.whole is not None
        self._by_storage[_storage_id(weights.whole)] = weights
        if is_new and (weights.is_on_host or not weights.needs_no_peers):
            self.expect(weights.coordinator)
            self._prefetch_after(weights, backward)
        return weights.whole

    def done_with(self, weights: ShardedWeights) -> None:
        """Release weights that backward is not expected to need again."""
        self._recent.pop(weights, None)
        self._in_graph.discard(weights)
        self._release_if_idle(weights)

    def finish_backward(self) -> list[Coordinator]:
        """Release what backward gathered."""
        for weights in list(self._recent):
            self.done_with(weights)
        return list(self._coordinators if self._frames else self._end_pass())

    def after_backward(self) -> None:
        """Serving the peers leaves nothing behind."""

    def reset(self) -> None:
        """Forget any pass that an exception has cut short."""
        while self._frames:
            self._pop_frame()
        self.finish_backward()

    def note_of(self, tensor: torch.Tensor) -> _SavedWeight | None:
        """Where `tensor` lies in a gathered buffer, if it does."""
        if released.is_released(tensor):
            self.supply([tensor])  # type: ignore[list-item]
        if not torch._C._has_storage(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        weights = self._by_storage.get(_storage_id(tensor))
        if weights is None:
            return None
        view = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return _SavedWeight(weights, tensor.dtype, view)

    def _pop_frame(self) -> nn.Module:
        frame = self._frames.pop()
        if frame.saving is not None:
            frame.saving.__exit__()
        for weights in frame.held:
            self._held.remove(weights)
            self._release_if_idle(weights)
        return frame.module

    def _keep_for_backward(self, weights: ShardedWeights) -> None:
        was_recent = self._recent.pop(weights, True) is None
        self._recent[weights] = None
        if not was_recent:
            newest_first = dict.fromkeys(self.usages[each].unit for each in reversed(self._recent))
            kept = list(newest_first)[:UNITS_KEPT_IN_BACKWARD]
            for each in [each for each in self._recent if self.usages[each].unit not in kept]:
                if each not in self._in_graph:
                    self.done_with(each)

    def _release_if_idle(self, weights: ShardedWeights) -> None:
        if weights not in self._held and weights not in self._recent:
            if weights.whole is not None:
                self._by_storage.pop(_storage_id(weights.whole), None)
            weights.release()

    def _prefetch_after(self, weights: ShardedWeights, backward: bool) -> None:
        if self._last_bound is not None and self._last_bound in self.usages:
            self.usages[self._last_bound].successors[backward] = weakref.ref(weights)
        self._last_bound = weights
        self._prefetched.discard(weights)

        budget = self.usages[weights].prefetch_numel
        upcoming: list[ShardedWeights] = []
        while budget > 0 and len(upcoming) < MOST_PREFETCHES:
            successor = self.usages[weights].successors.get(backward, lambda: None)()
            if successor is None or successor not in self.usages:
                break
            weights = successor
            budget -= weights.plan.numel
            upcoming.append(weights)
        # Wrong guesses go at once, or a model that takes a new path would fill the memory.
        for wrong in self._prefetched.difference(upcoming):
            self._release_if_idle(wrong)
        self._prefetched = set(upcoming)
        for weights in upcoming:
            weights.prefetch(backward)

    def _end_pass(self) -> set[Coordinator]:
        for weights in self._prefetched:
            self._release_if_idle(weights)
        self._prefetched.clear()
        self._last_bound = None
        coordinators, self._coordinators = self._coordinators, set()
        return coordinators


class _Saver:
    """The hooks of Note [Saved weights]. Other tensors go on to the hooks that these cover."""

    def __init__(self, residency: Residency, outer: tuple[Any, Any] | None) -> None:
        self._residency = residency
        hooks: tuple[Any, Any] = outer or (_pack_plainly, _unpack_plainly)
        self._pack_other, self._unpack_other = hooks

    def pack(self, tensor: torch.Tensor) -> Any:
        return self._residency.note_of(tensor) or self._pack_other(tensor)

    def unpack(self, saved: Any) -> torch.Tensor:
        if not isinstance(saved, _SavedWeight):
            return self._unpack_other(saved)
        if saved.weights not in self._residency.usages:
            raise UsageError("backward reached a model whose engine has been destroyed.")
        whole = self._residency.use(saved.weights)
        return whole.new_empty(0, dtype=saved.dtype).set_(whole.untyped_storage(), *saved.view)


def _pack_plainly(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack_plainly(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    # Autograd leaves this check to the hooks, where there are any.
    tensor, version = saved
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
            f"{tensor._version}; expected version {version} instead."
        )
    return tensor


residency = Residency()
released.suppliers.append(residency)
