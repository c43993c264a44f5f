"""An accelerator whose streams, events and threads run everything at once, and record its order."""

import contextlib
import itertools
import sys
from collections import defaultdict
from pathlib import Path

import torch

import zerocore
from tests.streams.races import Allocation, Free, Hold, Mark, Site, Wait
from zerocore.accelerator.cpu import CpuAccelerator

#: A name that needs no driver and is not the host's. Its tensors are really on the CPU.
DEVICE = torch.device("meta", 1)
HOST = torch.device("cpu")
PACKAGE = f"{Path(zerocore.__file__).parent}/"


class Buffer:
    """What is known of a storage. It lies on the storage object, and so dies with it."""

    _numbers = itertools.count()

    def __init__(self, trace=None, stream=None):
        self.number = next(self._numbers)
        self.stream = stream  # That allocated it, or None on the host.
        self.is_pinned = False
        self._trace = trace

    def __del__(self):
        if self.stream:
            self._trace.append(Free(self.number, self.stream))


def buffer_of(tensor):
    """Memory that no device op has made is the host's."""
    with torch._C.DisableTorchFunctionSubclass():
        attributes = vars(tensor.untyped_storage())
    return attributes.get("buffer") or attributes.setdefault("buffer", Buffer())


def is_on_device(tensor):
    return buffer_of(tensor).stream is not None


class RecordingAccelerator(CpuAccelerator):
    def __init__(self):
        self.trace = []
        self.thread = "the main thread"
        self.device_waits = []  # Where the host has waited for the device.
        self._streams = []
        self._default_stream = self.Stream()
        self._current = defaultdict(self.default_stream)  # By thread.

    def device(self, device_index=None):
        return DEVICE

    def build_target(self, device=None):
        return super().build_target(HOST)

    def Stream(self, priority=0):
        self._streams.append(Stream(self, f"stream {len(self._streams)}"))
        return self._streams[-1]

    def Event(self, enable_timing=False, blocking=False):
        return Event(self)

    @contextlib.contextmanager
    def stream(self, stream):
        previous = self.current_stream()
        self._current[self.thread] = stream or previous
        try:
            yield
        finally:
            self._current[self.thread] = previous

    def current_stream(self, device_index=None):
        return self._current[self.thread]

    def record_stream(self, tensor, stream):
        assert is_on_device(tensor), "record_stream was given a host tensor"
        self.trace.append(Hold(buffer_of(tensor).number, stream.name, call_sites()))

    def synchronize(self, device_index=None):
        for stream in self._streams:
            stream.synchronize()

    def empty_host(self, numel, dtype, pinned=False, transient=False):
        tensor = super().empty_host(numel, dtype)
        buffer_of(tensor).is_pinned = pinned
        return tensor

    def is_pinned(self, tensor):
        return buffer_of(tensor).is_pinned

    def empty_cache(self):
        """Unlike CUDA's, this does not wait for the device, so that nothing can count on it."""

    def allocate(self, tensor, what):
        """Make a new tensor's memory the device's."""
        stream = self.current_stream().name
        tensor.untyped_storage().buffer = buffer = Buffer(self.trace, stream)
        self.trace.append(Allocation(buffer.number, stream, what))

    def mark(self, timeline):
        self.trace.append(Mark(timeline))
        return len(self.trace)

    def wait(self, timeline, mark):
        self.trace.append(Wait(timeline, mark, call_sites()))


class Event:
    def __init__(self, accelerator):
        self._accelerator, self._mark = accelerator, None

    def record(self, stream=None):
        self._mark = self._accelerator.mark((stream or self._accelerator.current_stream()).name)

    def wait(self, stream=None):
        self._accelerator.wait((stream or self._accelerator.current_stream()).name, self._mark)

    def query(self):
        return False

    def synchronize(self):
        self._accelerator.wait(self._accelerator.thread, self._mark)
        self._accelerator.device_waits.append(sorted(map(str, call_sites())))


class Stream:
    def __init__(self, accelerator, name):
        self._accelerator, self.name = accelerator, name

    def record_event(self, event=None):
        event = event or Event(self._accelerator)
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        stream.record_event().wait(self)

    def synchronize(self):
        self.record_event().synchronize()


class Job:
    """Runs `work` now, but as another thread, so that it counts as running until `result`."""

    def __init__(self, accelerator, thread, work):
        self._accelerator, parent = accelerator, accelerator.thread
        accelerator.trace.append(Wait(thread, accelerator.mark(parent), frozenset()))
        accelerator.thread = thread
        try:
            self._value = work()
        finally:
            accelerator.thread = parent
        self._end = accelerator.mark(thread)

    def result(self):
        self._accelerator.wait(self._accelerator.thread, self._end)
        return self._value


class Executor:
    """For a ThreadPoolExecutor of one thread."""

    def __init__(self, accelerator, workers, name):
        assert workers == 1
        self._accelerator, self._thread = accelerator, f"the {name} thread"

    def submit(self, function, *arguments):
        return Job(self._accelerator, self._thread, lambda: function(*arguments))

    def shutdown(self):
        self.submit(lambda: None).result()


class Thread:
    """For threading.Thread."""

    def __init__(self, accelerator, target, args=(), daemon=None):
        self._executor = Executor(accelerator, 1, "background")
        self._call = target, *args

    def start(self):
        self._executor.submit(*self._call)


class Flag:
    """For threading.Event. It counts as set only once it has been waited for."""

    def __init__(self, accelerator):
        self._accelerator, self._was_awaited = accelerator, False

    def set(self):
        self._mark = self._accelerator.mark(self._accelerator.thread)

    def wait(self):
        self._was_awaited = True
        self._accelerator.wait(self._accelerator.thread, self._mark)

    def is_set(self):
        return self._was_awaited


def call_sites():
    """The calls in zerocore's source that are running now."""
    sites, frame = set(), sys._getframe()
    while (caller := frame.f_back) is not None:
        if (file := caller.f_code.co_filename).startswith(PACKAGE):
            sites.add(Site(file.removeprefix(PACKAGE), caller.f_lineno, frame.f_code.co_name))
        frame = caller
    return frozenset(sites)
