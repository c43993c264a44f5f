"""Telling the unshard policy what forward and autograd are about to use.

Note [Saved weights]
--------------------
During a hooked call, a saved-tensor hook replaces each view of an unsharded bucket with a note of
where it was, and backward unshards again on reading the note. So it does not matter how a block
hands back its results: in a dataclass, on an attribute, or in a global.
"""

import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from zerocore.comm.collectives import Passes
from zerocore.comm.order import Order
from zerocore.errors import UsageError
from zerocore.interrupts import interrupts
from zerocore.parallel.tensor.splits import is_distributed, taken_apart
from zerocore.torch_internals import (
    has_storage,
    is_transform_wrapper,
    never_a_graph,
    outside_transforms,
    storage_id,
    top_saved_tensors_hooks,
    version_witness,
)
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket
from zerocore.zero.params import lookup
from zerocore.zero.stage3.contexts import Contexts
from zerocore.zero.stage3.policy import UnshardPolicy
from zerocore.zero.stage3.reading import ReadAhead
from zerocore.zero.stage3.sharded_param import drop_stand_in, is_sharded, set_stand_in
from zerocore.zero.stage3.transforms import SavedWrapper, Transforms, hooks_enabled


class _SavedWeight(NamedTuple):
    bucket: Bucket
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    version: tuple[torch.Tensor, int] | None = None  # A witness, if autograd would check it.


class _SavedPart(NamedTuple):
    """A DTensor whose local part is a weight."""

    part: Any
    rebuild: Callable[[torch.Tensor], torch.Tensor]


class Scheduler:
    """One serves all engines, since one model's forward may call another's."""

    only_reads = True

    def __init__(self) -> None:
        self.policy = UnshardPolicy()
        self.contexts = Contexts(self)
        self.read_ahead = ReadAhead()
        self.gathered: list[Any] = []  # The `GatheredParameters` blocks that are open.
        self.transforms = Transforms(_are_hooks_only_ours)
        self._calls: list[tuple[nn.Module, AbstractContextManager[None] | None]] = []
        self._by_storage: dict[int, Bucket] = {}  # It may be out of date.
        self._orders: set[Order] = set()  # Whose ranks may need this one in this pass.
        self._passes: set[Passes] = set()  # That have been told of this pass.
        self._with_stand_in: list[nn.Parameter] = []

    def is_active(self) -> bool:
        """Whether a pass is running, so that using a parameter unshards it."""
        return bool(self._calls) or backward_pass.is_running

    def unshard(self, parameters: list[nn.Parameter]) -> None:
        """Unshard parameters that are used outside the modules that own them."""
        for parameter in parameters:
            fragment = lookup(parameter)
            if fragment is None or fragment.bucket.model is None:
                raise UsageError(
                    f"{parameter.ds_name} is sharded, but belongs to no engine. "  # type: ignore[attr-defined]
                    "Pass its model to zerocore.initialize, or build it outside zero.Init."
                )
            if not self._calls:  # A recomputation outside any hook may save the parameter itself.
                self.policy.keep_until_gradient(fragment.bucket)
            self.use(fragment.bucket)

    @never_a_graph()
    def is_prepared_for(self, buckets: Iterable[Bucket]) -> bool:
        """Whether the calls that are running leave `enter` nothing to do."""
        return (
            bool(self._calls) and all(map(self.policy.is_in_call, buckets)) and not _needs_saver()
        )

    def enter(self, module: nn.Module, unit: Hashable, buckets: Iterable[Bucket]) -> None:
        """Begin a module call, which needs `buckets`."""
        if not self._calls:
            self.policy.is_inference = not torch.is_grad_enabled()
            self.read_ahead.clear()
        if hooks := self.saving_tensors() if _needs_saver() else None:
            hooks.__enter__()
        self._calls.append((module, hooks))
        self.contexts.enter()
        self.policy.enter(unit)
        for bucket in buckets:
            if not self.policy.is_in_call(bucket) and not bucket.views.is_all_summoned:
                self.use(bucket)

    @contextmanager
    def saving_tensors(self) -> Iterator[None]:
        """A block with the hooks of Note [Saved weights]."""
        if _top_saver() is not None:
            yield
            return
        saver = _Saver(self, top_saved_tensors_hooks())
        with hooks_enabled(), saved_tensors_hooks(saver.pack, saver.unpack):
            yield

    @never_a_graph()
    def leave(self, module: nn.Module) -> None:
        """End a module call, and any inside it that an interrupt cut short."""
        if not any(called is module for called, _ in self._calls):
            return  # An earlier hook raised before `enter`.
        with outside_transforms():
            while self._pop_call() is not module:
                pass
            if not self._calls and not backward_pass.is_running:
                for order in sorted(self._end_pass(), key=lambda each: each.ranks):
                    order.end_pass(backward=False)

    def expect(self, order: Order) -> None:
        """Serve this order's ranks at the end of the pass, even if this one needs nothing."""
        self._orders.add(order)

    def use(self, bucket: Bucket) -> torch.Tensor:
        """The unsharded bucket, with the parameters pointing at it."""
        if backward := backward_pass.is_running:
            backward_pass.join(self)
        if not bucket.is_unsharded and bucket.needs_peers:
            self.expect(bucket.order)
        if bucket.passes not in self._passes:
            bucket.passes.begin()
            self._passes.add(bucket.passes)
        with outside_transforms():
            self.policy.use(bucket, backward)
        assert bucket.views.unsharded is not None
        self._by_storage[storage_id(bucket.views.unsharded)] = bucket
        return bucket.views.unsharded

    def use_together(self, buckets: list[Bucket]) -> None:
        """Have them all unsharded at once, however many units they belong to."""
        with self.policy.exempting(buckets):
            for bucket in buckets:
                self.use(bucket)

    def lend_shape(self, bucket: Bucket, parameter: nn.Parameter) -> None:
        """Give a sharded parameter its full shape until backward ends, without an all-gather."""
        backward_pass.join(self)
        if bucket.needs_peers:
            self.expect(bucket.order)
        set_stand_in(parameter)
        self._with_stand_in.append(parameter)

    def finish_backward(self) -> list[Order]:
        """Reshard what backward unsharded."""
        while self._with_stand_in:
            drop_stand_in(self._with_stand_in.pop())
        self.policy.end_backward()
        return list(self._orders if self._calls else self._end_pass())

    def after_backward(self) -> None:
        """Serving the peers leaves nothing behind."""

    def reset(self) -> None:
        """Forget any pass that an exception has cut short."""
        while self._calls:
            self._pop_call()
        self.finish_backward()
        self.read_ahead.clear()

    def note_of(self, tensor: torch.Tensor) -> _SavedWeight | None:
        """Where `tensor` lies in an unsharded bucket, if it does."""
        if is_sharded(tensor):
            self.unshard([tensor])  # type: ignore[list-item]
        if not has_storage(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        bucket = self._by_storage.get(address := storage_id(tensor))
        unsharded = bucket.views.unsharded if bucket else None
        if bucket is None or unsharded is None or storage_id(unsharded) != address:
            return None
        view = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        return _SavedWeight(bucket, tensor.dtype, *view)

    def read_note(self, saved: _SavedWeight) -> torch.Tensor:
        """The tensor that `note_of` was given."""
        if saved.bucket.model is None:
            flat, start = self._find_moved(saved.bucket, saved.offset * saved.dtype.itemsize)
            offset = start // saved.dtype.itemsize
        else:
            flat, offset = self.use(saved.bucket), saved.offset
        view = offset, saved.shape, saved.strides
        return flat.new_empty(0, dtype=saved.dtype).set_(flat.untyped_storage(), *view)

    def read_if_note(self, value: Any) -> Any:
        """The same, for a value that may be something else. The script may edit the result."""
        if not isinstance(value, _SavedWeight):
            return value
        tensor = self.read_note(value)
        if value.bucket.is_unsharded:
            value.bucket.views.expect_edits()
        return tensor

    def _find_moved(self, old: Bucket, start: int) -> tuple[torch.Tensor, int]:
        """The tensor and the byte of its storage to which a rebuild has moved a byte of `old`."""
        width = old.plan.dtype.itemsize
        index = bisect.bisect(old.plan.spans, start // width, key=lambda span: span.start) - 1
        parameter = old.plan.infos[index].parameter
        if (fragment := lookup(parameter)) and fragment.bucket.plan.sharding.reshards:
            if fragment.bucket.model is None:
                raise UsageError("backward reached a model whose engine has been destroyed.")
            self.use(fragment.bucket)
        within = start - old.plan.spans[index].start * width
        return parameter.detach(), int(parameter.storage_offset()) * parameter.itemsize + within

    def _pop_call(self) -> nn.Module:
        module, hooks = self._calls.pop()
        if hooks is not None:
            hooks.__exit__(None, None, None)
        self.contexts.leave()
        self.policy.leave()
        return module

    def _end_pass(self) -> set[Order]:
        self.policy.end_pass()
        self._by_storage.clear()
        while self._passes:
            self._passes.pop().end()
        orders, self._orders = self._orders, set()
        return orders


class _Saver:
    """The hooks of Note [Saved weights]. Other tensors go on to the hooks that these cover."""

    def __init__(self, scheduler: Scheduler, outer: tuple[Any, Any] | None) -> None:
        self._scheduler = scheduler
        self.is_alone = outer is None
        hooks: tuple[Any, Any] = outer or (_pack_plainly, _unpack_plainly)
        self._pack_other, self._unpack_other = hooks

    @never_a_graph()
    def pack(self, tensor: torch.Tensor) -> Any:
        if is_transform_wrapper(tensor):
            return SavedWrapper.of(tensor)
        if is_distributed(tensor):
            part, rebuild = taken_apart(tensor)
            is_weight = self._scheduler.note_of(part) is not None
            return _SavedPart(self.pack(part), rebuild) if is_weight else self._pack_other(tensor)
        if (note := self._scheduler.note_of(tensor)) is None:
            return self._pack_other(tensor)
        if self._pack_other is not _pack_plainly:
            return note
        return note._replace(version=(version_witness(tensor), tensor._version))

    @never_a_graph()
    def unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, _SavedWeight):
            if saved.version is not None:
                _check_version(*saved.version, saved.shape)
            return self._scheduler.read_note(saved)
        if isinstance(saved, _SavedPart):
            return saved.rebuild(self.unpack(saved.part))
        if isinstance(saved, SavedWrapper):
            _unpack_plainly((saved.contents, saved.version))
            return saved.wrapper
        return self._unpack_other(saved)


def _needs_saver() -> bool:
    return torch.is_grad_enabled() and _top_saver() is None


def _top_saver() -> _Saver | None:
    top = top_saved_tensors_hooks()
    owner = top and getattr(top[0], "__self__", None)
    return owner if isinstance(owner, _Saver) else None


def _are_hooks_only_ours() -> bool:
    saver = _top_saver()
    return saver is not None and saver.is_alone


def _pack_plainly(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), tensor._version


def _unpack_plainly(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    _check_version(*saved, saved[0].shape)
    return saved[0]


def _check_version(tensor: torch.Tensor, version: int, shape: torch.Size) -> None:
    """Autograd leaves this check to the hooks, where there are any."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a tensor of shape {list(shape)} is at version "
            f"{tensor._version}; expected version {version} instead."
        )


scheduler = Scheduler()
interrupts.passes.append(scheduler.is_active)
