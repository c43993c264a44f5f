"""Treating some CPU tensors as a GPU's, and recording each read and write as CUDA would order it.

with recording() as recorder:
    ...  # Anything, with `accelerator.DEVICE` as the device.
races.check(recorder.trace)
"""

import contextlib
import functools
import sys
from collections import Counter, defaultdict
from pathlib import Path
from threading import current_thread, main_thread
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.streams.accelerator import (
    DEVICE,
    HOST,
    PACKAGE,
    Executor,
    Flag,
    RecordingAccelerator,
    Thread,
    buffer_of,
    is_on_device,
)
from tests.streams.races import Access, Work
from zerocore.comm.communicators import get_communicators
from zerocore.op_builder import OpBuilder, ops_for
from zerocore.zero.grads.downloads import adding_thread
from zerocore.zero.host_copies import host_copies

_TORCH, _HERE = f"{Path(torch.__file__).parent}/", __file__
# Below these, C++ names the device of an op's result, and knows the simulated one only as "cpu".
_COMPOSITES = (f"{_TORCH}autograd/", f"{_TORCH}nn/functional.py")
_TOUCH_NO_ELEMENTS = {"set_", "empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_SHOW_THE_HOST_A_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Our kernels work on addresses, which no dispatch mode sees. These say what each reads and writes.
_OPS = {
    "sum_squares": lambda tensors: (tensors, []),
    "scale": lambda tensors, multiplier: ([], tensors),
    "adam": lambda segments, *_: (
        [s[:2] for s in segments],
        [(s.master if s.result is None else (), *s[2:]) for s in segments],
    ),
    "accumulate": lambda total, parts, overwrite: (parts, total),
    "pack": lambda flat, offsets, sources, multiplier: (sources, flat),
}
_COLUMN_OPS = {
    "gather": lambda packed, flat, columns: (flat, packed),
    "scatter": lambda packed, flat, columns: (packed, flat),
    "sum_squares": lambda segments: ([s.values for s in segments], [s.sums for s in segments]),
    "repack": lambda targets, sources: (sources, targets),
    "add_scaled": lambda total, parts, *_: (parts, total),
}


class MisuseError(AssertionError):
    """CUDA or NCCL would refuse the call, or give a wrong result in any order."""


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.accelerator = RecordingAccelerator()
        self.trace = self.accelerator.trace
        self.launches = Counter()  # The kernels and copies that zerocore starts, by op and line.
        self.is_paused = False
        self._group_streams = defaultdict(self.accelerator.Stream)
        self._collectives = {}  # The event at the end of each, by its Work.

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard against it is slow.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if asks_for_device := kwargs.get("device") == DEVICE:
            kwargs["device"] = HOST
        # gloo's threads inherit the mode.
        if self.is_paused or func.is_view or current_thread() is not main_thread():
            return func(*args, **kwargs)
        is_pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        name, caller = func._opname, sys._getframe(1).f_code.co_filename
        with self._paused():
            if func.namespace == "c10d":
                self._note_collective(name, args, result)
                return result
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
            written = [a.name for a in func._schema.arguments if a.is_write]
            writes = _tensors([named.pop(key, None) for key in written])
            reads = _tensors(list(named.values()))
            if "device" not in kwargs:
                on_device = any(map(is_on_device, reads + writes))
            else:
                on_device = asks_for_device or caller.startswith(_COMPOSITES)
            new = self._place(name, result, reads + writes, on_device)
            for tensor in new:
                buffer_of(tensor).is_pinned = is_pinned
            if name in ("copy_", "_to_copy"):
                self._note_copy(*writes, *new, *reads, named.get("non_blocking", False))
            elif name not in _TOUCH_NO_ELEMENTS:
                is_like = name.endswith("_like") or name.startswith("new_")
                self._note(name, [] if is_like else reads, writes + new)
                if on_device and not _SHOW_THE_HOST_A_VALUE.isdisjoint(func.tags):
                    self.accelerator.current_stream().synchronize()
        return result

    def recorded_op(self, op, name, operands, device):
        """One of our ops, as a single launch."""

        def run(*arguments):
            with self._paused():
                reads, writes = map(_tensors, operands(*arguments))
                if device == DEVICE:
                    _require_device(name, reads + writes)
                result = op(*arguments)
                new = self._place(name, result, [], device == DEVICE)
                self._note(name, reads, writes + new)
            return result

        return run

    def note_host_read(self, name, tensor):
        with self._paused():
            self._note(name, [tensor], [])

    def finish_collective(self, work, wait):
        """As NCCL's `wait`, which holds up the current stream and not the host."""
        with self._paused():  # gloo may copy the result now.
            succeeded = wait()
        if work in self._collectives:
            self._collectives.pop(work).wait()
        return succeeded

    def _note(self, name, reads, writes, timeline=None):
        accelerator, (place, is_ours) = self.accelerator, _origin()
        if timeline is None and any(map(is_on_device, reads + writes)):
            reads = [tensor for tensor in reads if tensor.ndim or is_on_device(tensor)]  # Scalars.
            _require_device(name, reads + writes)
            timeline = accelerator.current_stream().name
        accesses = [_access(t, False) for t in reads] + [_access(t, True) for t in writes]
        if accesses := [access for access in accesses if access.stop > access.start]:
            what = f"{name} at {place}"
            self.launches[what] += is_ours and timeline is not None
            self.trace.append(
                Work(timeline or accelerator.thread, accelerator.thread, accesses, what)
            )

    def _note_copy(self, target, source, non_blocking):
        if not target.numel():
            return None
        if is_on_device(target) == is_on_device(source):
            return self._note("copy", [source], [target])
        stream, reads = self.accelerator.current_stream(), [source]
        if not is_on_device(source) and not buffer_of(source).is_pinned:
            self._note("copy", [reads.pop()], [])  # CUDA stages pageable memory before it returns.
        self._note("copy", reads, [target], stream.name)
        return None if non_blocking else stream.synchronize()

    def _note_collective(self, name, args, result):
        if _origin()[0].startswith("comm/channel.py"):
            return  # Messages between hosts.
        tensors = _tensors(args)
        _require_device(name, tensors)
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise MisuseError(f"{name} at {_origin()[0]} needs contiguous tensors.")
        group = next(dist.ProcessGroup.unbox(a) for a in args if isinstance(a, torch.ScriptObject))
        if len(tensors) == 2:
            _check_in_place(name, *sorted(tensors, key=torch.numel), group.rank())
        stream = self._group_streams[group.group_name]
        stream.wait_stream(self.accelerator.current_stream())
        self._note(name, tensors[1:], tensors[:1], stream.name)
        work = result[-1] if isinstance(result, tuple) else result
        self._collectives[dist.Work.unbox(work)] = stream.record_event()

    def _place(self, name, result, operands, on_device):
        """The tensors of `result` that have new memory."""
        old = [tensor.untyped_storage() for tensor in operands]
        new = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in old]
        for tensor in new if on_device else ():
            self.accelerator.allocate(tensor, f"{name} at {_origin()[0]}")
        return new

    @contextlib.contextmanager
    def _paused(self):
        was_paused, self.is_paused = self.is_paused, True
        try:
            with torch._C.DisableTorchFunctionSubclass():
                yield
        finally:
            self.is_paused = was_paused


@contextlib.contextmanager
def recording():
    """A block in which zerocore runs on the simulated device. Engines must not outlive it."""
    recorder = Recorder()
    accelerator, real_load, real_wait = recorder.accelerator, OpBuilder.load, dist.Work.wait

    def load(builder):
        op = real_load(builder)
        if builder.OP in _OPS:
            return recorder.recorded_op(op, builder.OP, _OPS[builder.OP], builder.device)
        ops = {
            name: recorder.recorded_op(getattr(op, name), name, operands, builder.device)
            for name, operands in _COLUMN_OPS.items()
        }
        return SimpleNamespace(**ops)

    def wait(work, *arguments):
        return recorder.finish_collective(work, lambda: real_wait(work, *arguments))

    threading = SimpleNamespace(
        Thread=functools.partial(Thread, accelerator), Event=functools.partial(Flag, accelerator)
    )
    executor = functools.partial(Executor, accelerator)
    replacements = {
        "zerocore.accelerator.choice._current": accelerator,
        "zerocore.op_builder.OpBuilder.load": load,
        "zerocore.checkpoint.background.threading": threading,
        "zerocore.optim.zenflow.worker.ThreadPoolExecutor": executor,
        "zerocore.zero.grads.downloads.ThreadPoolExecutor": executor,
        "torch.distributed.Work.wait": wait,
        **_tensor_methods(recorder),
    }
    with contextlib.ExitStack() as stack:
        for cached in (ops_for, host_copies, adding_thread):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        order = get_communicators().world  # It outlives the engines.
        own = {"_stream": accelerator.Stream(), "_written": accelerator.Event()}
        stack.enter_context(mock.patch.multiple(order, **own))
        yield stack.enter_context(recorder)


def _tensor_methods(recorder):
    """Those whose answer depends on the device, and which the dispatcher does not see."""
    real, real_slice = torch._C.TensorBase, torch.UntypedStorage.__getitem__

    def device(tensor):
        is_simulated = not recorder.is_paused and is_on_device(tensor)
        return DEVICE if is_simulated else real.device.__get__(tensor)

    def to(tensor, *args, copy=False, **kwargs):
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if target in (None, tensor.device):
            return real.to(tensor, dtype or tensor.dtype, copy=copy)
        options = {"dtype": dtype, "device": target, "non_blocking": non_blocking}
        return torch.ops.aten._to_copy.default(tensor, **options)

    def numpy(tensor):
        if tensor.device == DEVICE:
            raise MisuseError(f"numpy at {_origin()[0]} was given a device tensor.")
        recorder.note_host_read("numpy", tensor)
        return real.numpy(tensor)

    def slice_storage(storage, index):
        part = real_slice(storage, index)
        if isinstance(index, slice):
            vars(part).update(vars(storage))
        return part

    return {
        "torch.Tensor.device": property(device),
        "torch.Tensor.is_cpu": property(lambda tensor: tensor.device == HOST),
        "torch.Tensor.to": to,
        "torch.Tensor.cpu": lambda tensor: tensor.to(HOST),
        "torch.Tensor.numpy": numpy,
        "torch.Tensor.tolist": lambda tensor: real.tolist(tensor.cpu().clone()),
        "torch.UntypedStorage.__getitem__": slice_storage,
    }


def _origin():
    """The line that asked for the running op, and whether zerocore asked, rather than the model."""
    frame, is_autograd = sys._getframe(), False
    wrapper = f"{PACKAGE}zero/stage3/inner_calls.py"  # It only passes on the model's calls.
    while (file := frame.f_code.co_filename).startswith((_TORCH, _HERE, wrapper)):
        is_autograd |= file.startswith(f"{_TORCH}autograd/")
        frame = frame.f_back
    is_ours = file.startswith(PACKAGE) and not is_autograd
    return f"{file.removeprefix(PACKAGE)}:{frame.f_lineno}", is_ours


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _access(tensor, writes):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.data_ptr(), (last + 1) * tensor.itemsize if tensor.numel() else 0
    return Access(buffer_of(tensor).number, start, start + size, writes)


def _require_device(name, tensors):
    if not all(map(is_on_device, tensors)):
        raise MisuseError(f"{name} at {_origin()[0]} has a host tensor where a device's belongs.")


def _check_in_place(name, part, whole, rank):
    offset = part.data_ptr() - whole.data_ptr()
    if -part.nbytes < offset < whole.nbytes and offset != rank * part.nbytes:
        raise MisuseError(f"{name} at {_origin()[0]} is in place, but not on this rank's part.")
