"""What the rest of zerocore may ask of a device. Method names are DeepSpeed's where it has one."""

import importlib
import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, ClassVar, Protocol

import torch

from zerocore.accelerator import host
from zerocore.accelerator.target import BuildTarget


class Event(Protocol):
    """A point in a stream's work."""

    def record(self, stream: Any = None) -> None: ...
    def wait(self, stream: Any = None) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any) -> float: ...


class Stream(Protocol):
    """A queue of device work, which runs in order."""

    def wait_stream(self, stream: Any) -> None: ...
    def wait_event(self, event: Any) -> None: ...
    def record_event(self, event: Any = None) -> Event: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


# Inside the class these two names are methods.
_Stream = Stream
_Event = Event

_thread = threading.local()


class Accelerator(ABC):
    """One kind of device. A `device_index` of None means this rank's device."""

    name: ClassVar[str]

    # Devices

    @abstractmethod
    def is_available(self) -> bool: ...

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def set_device(self, device_index: int) -> None: ...

    @abstractmethod
    def device(self, device_index: int | None = None) -> torch.device: ...

    @abstractmethod
    def device_model(self, device_index: int | None = None) -> str:
        """The product name, for people to read."""

    def device_name(self, device_index: int | None = None) -> str:
        """A string that `Tensor.to` takes. Without an index it names only the kind of device."""
        return self.name if device_index is None else str(self.device(device_index))

    def current_device_name(self) -> str:
        return str(self.device())

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.name

    @abstractmethod
    def communication_backend_name(self) -> str: ...

    def process_group_options(self, backend: str, timeout: timedelta) -> Any:
        """`pg_options` for one of the engine's own process groups."""
        return None

    def visible_devices_envs(self) -> list[str]:
        """The variables that choose which devices a process sees."""
        return []

    def library_versions(self) -> dict[str, str]:
        """The device's own libraries, by name."""
        return {}

    # Streams and events

    @abstractmethod
    def Stream(self, priority: int = 0) -> _Stream: ...

    @abstractmethod
    def Event(self, enable_timing: bool = False, blocking: bool = False) -> _Event: ...

    @abstractmethod
    def stream(self, stream: _Stream | None) -> AbstractContextManager[Any]:
        """Make `stream` current in this thread for a `with` block. None changes nothing."""

    @abstractmethod
    def current_stream(self, device_index: int | None = None) -> _Stream: ...

    @abstractmethod
    def default_stream(self, device_index: int | None = None) -> _Stream: ...

    @abstractmethod
    def record_stream(self, tensor: torch.Tensor, stream: _Stream) -> None:
        """Once `tensor` is freed, keep its memory from reuse until `stream` has caught up."""

    @abstractmethod
    def synchronize(self, device_index: int | None = None) -> None: ...

    # Device memory, in bytes

    @abstractmethod
    def memory_allocated(self, device_index: int | None = None) -> int: ...

    @abstractmethod
    def max_memory_allocated(self, device_index: int | None = None) -> int: ...

    @abstractmethod
    def memory_reserved(self, device_index: int | None = None) -> int: ...

    @abstractmethod
    def max_memory_reserved(self, device_index: int | None = None) -> int: ...

    @abstractmethod
    def reset_peak_memory_stats(self, device_index: int | None = None) -> None: ...

    @abstractmethod
    def total_memory(self, device_index: int | None = None) -> int: ...

    @abstractmethod
    def available_memory(self, device_index: int | None = None) -> int: ...

    def memory_stats(self, device_index: int | None = None) -> dict[str, int]:
        """The allocator's figures, under torch's names."""
        return {
            "allocated_bytes.all.current": self.memory_allocated(device_index),
            "allocated_bytes.all.peak": self.max_memory_allocated(device_index),
            "reserved_bytes.all.current": self.memory_reserved(device_index),
            "reserved_bytes.all.peak": self.max_memory_reserved(device_index),
        }

    def cache_freed_memory(self, enabled: bool = True) -> None:  # noqa: B027
        """Keep freed memory for reuse until `empty_cache`, as a GPU's allocator always does.

        Unless `enabled`, large blocks go back at once instead, which is slower and leaner.
        """

    @abstractmethod
    def empty_cache(self) -> None: ...

    # The host

    @abstractmethod
    def empty_host(
        self, numel: int, dtype: torch.dtype, pinned: bool = False, transient: bool = False
    ) -> torch.Tensor:
        """A flat host buffer, uninitialized. Only a pinned one can be copied asynchronously.

        Pinning is slow, so one that is needed anew at every step must be `transient`. Its memory
        is then kept for the next.
        """

    @abstractmethod
    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        """`tensor` in pinned memory. `align_bytes` is DeepSpeed's; pages are aligned anyway."""

    @abstractmethod
    def is_pinned(self, tensor: torch.Tensor) -> bool: ...

    def available_host_memory(self) -> int:
        """Bytes that can still be allocated on the host, within any cgroup limit."""
        return host.available_memory()

    def usable_cores(self) -> int:
        """Cores that this process can keep busy, given its affinity and any cgroup quota."""
        return host.usable_cores()

    def cores_near_device(self) -> frozenset[int]:
        """The cores of the NUMA node that this rank's device is attached to, if that is known."""
        return frozenset()

    # Random numbers

    @abstractmethod
    def manual_seed(self, seed: int) -> None: ...

    @abstractmethod
    def manual_seed_all(self, seed: int) -> None: ...

    @abstractmethod
    def initial_seed(self) -> int: ...

    @abstractmethod
    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor: ...

    @abstractmethod
    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None: ...

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        return torch.default_generator

    # Ranges for the device's profiler, or else for torch's

    def range_push(self, msg: str) -> None:
        ranges = vars(_thread).setdefault("ranges", [])
        ranges.append(torch.profiler.record_function(msg).__enter__())

    def range_pop(self) -> None:
        if ranges := getattr(_thread, "ranges", None):
            ranges.pop().__exit__(None, None, None)

    # Number formats

    @abstractmethod
    def is_bf16_supported(self) -> bool: ...

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()

    # Op builders

    def build_target(self, device: torch.device | None = None) -> BuildTarget:
        """What to build for, to work on memory of `device` (by default this rank's)."""
        kind = (device or self.device()).type
        if kind == "cpu":
            return BuildTarget(kind, vector_instructions=host.vector_instructions())
        return BuildTarget(kind)

    def get_op_builder(self, class_name: str) -> Any:
        """The builder class of that name, or None where zerocore has no such op."""
        # By name, since op builders stand above the accelerator and import it.
        return importlib.import_module("zerocore.op_builder").BUILDERS.get(class_name)

    def create_op_builder(self, class_name: str) -> Any:
        """A builder for this rank's device, or None where zerocore has no such op."""
        builder_class = self.get_op_builder(class_name)
        return builder_class and builder_class(self.device())
