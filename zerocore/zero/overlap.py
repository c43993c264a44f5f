"""Letting the all-gather of updated parameters run beside the next forward, at stages 1 and 2.

Note [Parameters in flight]
---------------------------
`step` launches each bucket's all-gather in the model's order, and waits only for those that come
before the first block. Each block's next call waits for its own, and for those of the modules
between it and the next block. Until then a parameter has a class that intercepts torch functions,
so whatever else reads or edits it waits first. `torch.tensor` is intercepted too, up to the first
block. Two things would get past that, and `step` waits for them itself: a tensor that shares a
parameter's memory, as a kept `state_dict()` does, and a graph that holds the blocks, so that
Python never calls them.
"""

import functools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.collectives import Handle
from zerocore.phases import phase
from zerocore.torch_internals import (
    as_plain_tensors,
    before_compiling,
    call_override,
    call_with_hooks,
    never_a_graph,
    set_call_override,
    tree_leaves,
)
from zerocore.zero.blocks import find_blocks
from zerocore.zero.bucket import Bucket
from zerocore.zero.constructors import Constructors
from zerocore.zero.interception import member_name, set_mixin
from zerocore.zero.params import lookup

# What loops ask of parameters between steps. Any other question may precede a read from C++.
_NO_WAIT = {"_version", "device", "dtype", "grad", "is_floating_point", "numel", "requires_grad"}

_in_use: weakref.WeakSet["ParamAllGather"] = weakref.WeakSet()


class _Overlap(Enum):
    WATCHING = auto()  # Whether the next forward calls a block from Python.
    ON = auto()
    OFF = auto()


class ParamAllGather:
    """The all-gathers that follow an update; see Note [Parameters in flight]."""

    def __init__(self, model: nn.Module, buckets: Sequence[Bucket], may_overlap: bool) -> None:
        self._buckets = sorted(buckets, key=lambda bucket: bucket.key)
        # "Needs" count buckets from the first, since all-gathers end in the order of their launch.
        self._needs = {bucket: index + 1 for index, bucket in enumerate(self._buckets)}
        self._block_needs = _block_needs(model, self._needs) if may_overlap else {}
        self._first_needs = self._block_needs.pop(model, 0)
        self._overlap = _Overlap.WATCHING if self._block_needs else _Overlap.OFF
        self._in_flight: deque[tuple[Bucket, Handle[torch.Tensor]]] = deque()
        self._calls: list[_WaitingCall] = []
        self._is_in_forward = False
        self._stream = get_accelerator().current_stream()
        self._lock = threading.RLock()  # Any of the script's threads may read a weight.

    def launch(self, overlap: bool) -> None:
        """Without `overlap`, the parameters are complete on return."""
        assert not self._in_flight  # Whatever wrote the shards has waited.
        self._in_flight.extend((bucket, bucket.all_gather_params()) for bucket in self._buckets)
        overlap &= any(handle.work is not None for _, handle in self._in_flight)
        if overlap and self._overlap is _Overlap.ON:
            aliased = [n for each, n in self._needs.items() if each.persistent_views.has_aliases]
            self._wait_for_first(max([self._first_needs, *aliased]))
        else:
            self.wait()
        if self._in_flight:
            self._intercept()
        elif overlap and self._overlap is _Overlap.WATCHING:
            self._wrap_blocks()

    def wait(self) -> None:
        """Complete all parameters, and leave no trace on them or on the modules."""
        with self._lock:
            self._wait_for_first(len(self._buckets))
            self._unwrap_blocks()

    def wait_for_bucket(self, bucket: Bucket) -> None:
        """Complete one bucket's parameters, for the current stream and for the training stream."""
        self._wait_for_first(self._needs[bucket])
        self._stream.wait_stream(get_accelerator().current_stream())

    @never_a_graph()
    def enter_block(self, block: nn.Module) -> None:
        """Complete what a block and the modules up to the next one will use."""
        self._is_in_forward = True
        _constructors().restore()
        if self._overlap is _Overlap.WATCHING:
            self._overlap = _Overlap.ON
            self._unwrap_blocks()
        self._wait_for_first(self._block_needs[block])

    def prepare_for_compiler(self) -> None:
        """A graph is about to be traced, and must see plain parameters."""
        if self._in_flight and not self._is_in_forward:
            self._overlap = _Overlap.OFF  # Or its guards would fail after every step.
        self._wait_for_first(len(self._buckets))

    def _wait_for_first(self, count: int) -> None:
        with self._lock, phase("communication"):
            while self._in_flight and self._needs[self._in_flight[0][0]] <= count:
                bucket, handle = self._in_flight[0]
                handle.wait()
                self._in_flight.popleft()
                bucket.finish_all_gather()
                for info in bucket.plan.infos:
                    if isinstance(info.parameter, _InFlight):
                        set_mixin(info.parameter, None)
                if not self._in_flight:
                    self._unwrap_blocks()
                    if not any(each._in_flight for each in _in_use):
                        _constructors().restore()

    def _intercept(self) -> None:
        for bucket, _ in self._in_flight:
            for info in bucket.plan.infos:
                set_mixin(info.parameter, _InFlight)
        self._is_in_forward = False
        self._wrap_blocks()
        before_compiling(_prepare_for_compiler)
        _in_use.add(self)
        _constructors().intercept()
        _finish_at_exit(os.getpid())

    def _wrap_blocks(self) -> None:
        self._calls = [_WaitingCall(block, self.enter_block) for block in self._block_needs]

    def _unwrap_blocks(self) -> None:
        while self._calls:
            self._calls.pop().remove()


class _InFlight(torch.Tensor):
    """A parameter whose elements are on their way from other ranks."""

    @classmethod
    @never_a_graph()
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if member_name(func) in _NO_WAIT:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        in_flight = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _InFlight)]
        if not in_flight:  # It lies in a container that torch knows, and its pytrees do not.
            _wait_for_all()
        for parameter in in_flight:
            _wait_for_parameter(parameter)
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            return nn.Parameter(args[0], requires_grad=False)  # It insists on the argument's type.
        return func(*args, **kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_wait_for_parameter(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _wait_for_parameter(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wait_for_parameter(self).__reduce_ex__(protocol)


class _WaitingCall:
    """Stands where `Module.compile` keeps its wrapper, so that no graph and no copy sees it."""

    def __init__(self, block: nn.Module, enter: Callable[[nn.Module], None]) -> None:
        self._block, self._enter, self._compiled = block, enter, call_override(block)
        set_call_override(block, self)

    def remove(self) -> None:
        outer = call_override(self._block)
        if outer is self:
            set_call_override(self._block, self._compiled)
        while isinstance(outer, _WaitingCall):  # Of engines that share the block.
            if outer._compiled is self:
                outer._compiled = self._compiled
            outer = outer._compiled

    @never_a_graph(callees_too=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._enter(self._block)
        return (self._compiled or call_with_hooks(self._block))(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def _wait_for_parameter(parameter: torch.Tensor) -> torch.Tensor:
    if (fragment := lookup(parameter)) and fragment.bucket.model:
        fragment.bucket.model.param_all_gather.wait_for_bucket(fragment.bucket)
    else:  # The script has made another of its type.
        set_mixin(parameter, None)
    return parameter


@functools.cache
def _constructors() -> Constructors:
    return Constructors(lambda data: _wait_for_all() if isinstance(data, _InFlight) else None)


def _block_needs(model: nn.Module, needs: dict[Bucket, int]) -> dict[nn.Module, int]:
    """For each block, and under `model` for the modules before the first."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return {}  # It reads parameters from C++.

    def needs_of(module: nn.Module, recurse: bool) -> int:
        fragments = filter(None, map(lookup, module.parameters(recurse)))
        return max((needs.get(fragment.bucket, 0) for fragment in fragments), default=0)

    blocks, found, last = set(find_blocks(model).values()), {model: 0}, model
    for module in model.modules():
        if module in blocks:
            found[last := module] = needs_of(module, recurse=True)
        found[last] = max(found[last], needs_of(module, recurse=False))
    return found


def _prepare_for_compiler(_: object) -> None:
    for each in _in_use:
        each.prepare_for_compiler()


def _wait_for_all() -> None:
    for each in _in_use:
        each.wait()


@functools.cache
def _finish_at_exit(pid: int) -> None:
    """Peers may still be receiving this rank's shards when its script ends."""

    def finish() -> None:
        if _in_use and not hasattr(sys, "last_value"):
            _wait_for_all()
            get_accelerator().synchronize()

    # Unlike `atexit`'s hooks, this also runs in a rank that multiprocessing has forked.
    multiprocessing.util.Finalize(None, finish, exitpriority=0)


os.register_at_fork(before=_wait_for_all)  # A child has no transport to wait for.
