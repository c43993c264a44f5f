"""The host as the accelerator. Work is done by the time a call returns."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from zerocore.accelerator import host
from zerocore.accelerator.interface import Accelerator
from zerocore.errors import UsageError


class CpuEvent:
    def __init__(self) -> None:
        self._recorded_at: float | None = None

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "CpuEvent") -> float:
        """Milliseconds from this event to `end_event`."""
        if self._recorded_at is None or end_event._recorded_at is None:
            raise UsageError("Record both events before asking for the time between them.")
        return 1000 * (end_event._recorded_at - self._recorded_at)


class CpuStream:
    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: CpuEvent | None = None) -> CpuEvent:
        event = event or CpuEvent()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class CpuAccelerator(Accelerator):
    """Each rank of the node counts as a device, and its resident memory as device memory."""

    name = "cpu"

    def __init__(self) -> None:
        self._default_stream = CpuStream()
        self._thread = threading.local()

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    def current_device(self) -> int:
        return int(os.environ.get("LOCAL_RANK", "0"))

    def set_device(self, device_index: int) -> None:
        pass

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device("cpu")

    def device_model(self, device_index: int | None = None) -> str:
        return host.processor_model()

    def communication_backend_name(self) -> str:
        return "gloo"

    def Stream(self, priority: int = 0) -> CpuStream:
        return CpuStream()

    def Event(self, enable_timing: bool = False, blocking: bool = False) -> CpuEvent:
        return CpuEvent()

    @contextlib.contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        previous = self.current_stream()
        self._thread.stream = stream or previous
        try:
            yield
        finally:
            self._thread.stream = previous

    def current_stream(self, device_index: int | None = None) -> CpuStream:
        return getattr(self._thread, "stream", self._default_stream)

    def default_stream(self, device_index: int | None = None) -> CpuStream:
        return self._default_stream

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        pass

    def synchronize(self, device_index: int | None = None) -> None:
        pass

    def memory_allocated(self, device_index: int | None = None) -> int:
        return host.resident_memory()

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return host.peak_resident_memory()

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        host.reset_peak_resident_memory()

    def total_memory(self, device_index: int | None = None) -> int:
        return host.total_memory()

    def available_memory(self, device_index: int | None = None) -> int:
        return host.available_memory()

    def cache_freed_memory(self, enabled: bool = True) -> None:
        host.keep_free_memory(enabled)

    def empty_cache(self) -> None:
        host.release_free_memory()

    def empty_host(
        self, numel: int, dtype: torch.dtype, pinned: bool = False, transient: bool = False
    ) -> torch.Tensor:
        return torch.empty(numel, dtype=dtype, device="cpu")

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return False

    def manual_seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def is_bf16_supported(self) -> bool:
        return True
