"""NVIDIA GPUs, through torch.cuda."""

import mmap
import weakref
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.cuda.nccl

from zerocore.accelerator import host
from zerocore.accelerator.interface import Accelerator
from zerocore.accelerator.target import BuildTarget
from zerocore.errors import ZerocoreError

# torch's pinned allocator rounds sizes up to a power of two and never gives memory back, which
# can double the cost of offloaded state. Buffers of this many bytes are pinned at their own size.
_PIN_EXACTLY_FROM = 32 << 20
_PINNED_FOR_ALL_CONTEXTS = 1  # cudaHostRegisterPortable


class CudaAccelerator(Accelerator):
    name = "cuda"

    def is_available(self) -> bool:
        # torch.cuda.is_available() starts the driver, after which a forked child cannot use it.
        # The count comes from NVML instead.
        return self.device_count() > 0

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def set_device(self, device_index: int) -> None:
        torch.cuda.set_device(device_index)

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device("cuda", self.current_device() if device_index is None else device_index)

    def device_model(self, device_index: int | None = None) -> str:
        return torch.cuda.get_device_name(device_index)

    def communication_backend_name(self) -> str:
        return "nccl"

    def process_group_options(self, backend: str, timeout: timedelta) -> Any:
        if backend != "nccl":
            return None
        options = torch.distributed.ProcessGroupNCCL.Options()
        options.is_high_priority_stream = True  # Or a collective queues behind large kernels.
        options._timeout = timeout  # torch warns if this is not the group's.
        return options

    def visible_devices_envs(self) -> list[str]:
        return ["CUDA_VISIBLE_DEVICES"]

    def library_versions(self) -> dict[str, str]:
        versions = {"CUDA": str(torch.version.cuda)}
        if torch.distributed.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        return versions

    def Stream(self, priority: int = 0) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=priority)

    def Event(self, enable_timing: bool = False, blocking: bool = False) -> torch.cuda.Event:
        return torch.cuda.Event(enable_timing=enable_timing, blocking=blocking)

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def current_stream(self, device_index: int | None = None) -> torch.cuda.Stream:
        return torch.cuda.current_stream(device_index)

    def default_stream(self, device_index: int | None = None) -> torch.cuda.Stream:
        return torch.cuda.default_stream(device_index)

    def record_stream(self, tensor: torch.Tensor, stream: Any) -> None:
        tensor.record_stream(stream)

    def synchronize(self, device_index: int | None = None) -> None:
        torch.cuda.synchronize(device_index)

    def memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.memory_allocated(device_index)

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_allocated(device_index)

    def memory_reserved(self, device_index: int | None = None) -> int:
        return torch.cuda.memory_reserved(device_index)

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_reserved(device_index)

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        torch.cuda.reset_peak_memory_stats(device_index)

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.get_device_properties(device_index).total_memory

    def available_memory(self, device_index: int | None = None) -> int:
        free, _ = torch.cuda.mem_get_info(device_index)
        return free + self.memory_reserved(device_index) - self.memory_allocated(device_index)

    def memory_stats(self, device_index: int | None = None) -> dict[str, int]:
        return torch.cuda.memory_stats(device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def empty_host(
        self, numel: int, dtype: torch.dtype, pinned: bool = False, transient: bool = False
    ) -> torch.Tensor:
        if pinned and not transient and numel * dtype.itemsize >= _PIN_EXACTLY_FROM:
            return _pinned_bytes(numel * dtype.itemsize).view(dtype)
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=pinned)

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory()

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def cores_near_device(self) -> frozenset[int]:
        gpu: Any = torch.cuda.get_device_properties(self.current_device())
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        return host.cores_near(address)

    def manual_seed(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        torch.cuda.manual_seed_all(seed)

    def initial_seed(self) -> int:
        return torch.cuda.initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device(device_index))

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.cuda.set_rng_state(new_state, self.device(device_index))

    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[self.device(device_index).index]

    def range_push(self, msg: str) -> None:
        torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        torch.cuda.nvtx.range_pop()

    def is_bf16_supported(self) -> bool:
        return torch.cuda.is_bf16_supported()

    def build_target(self, device: torch.device | None = None) -> BuildTarget:
        if device is not None and device.type != self.name:
            return super().build_target(device)
        major, minor = torch.cuda.get_device_capability(device)
        return BuildTarget(self.name, capability=10 * major + minor)


def _pinned_bytes(size: int) -> torch.Tensor:
    # A mapping of its own, since CUDA pins whole pages and refuses to pin one twice.
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    # To fork a data loader's worker, Linux copies all pinned pages. Before 5.9 it instead moves
    # this process to new pages at its next write, while the GPU goes on using the old ones.
    pages.madvise(mmap.MADV_DONTFORK)
    block = np.frombuffer(pages, dtype=np.uint8)
    buffer = torch.from_numpy(block)
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(buffer.data_ptr(), size, _PINNED_FOR_ALL_CONTEXTS)
    if status != runtime.cudaError.success:
        raise ZerocoreError(
            f"Could not pin {size / 2**30:.1f} GiB of host memory "
            f'({runtime.cudaGetErrorString(status)}). Set "pin_memory": false in the config.'
        )
    weakref.finalize(block, _unpin, buffer.data_ptr(), torch.cuda.current_device()).atexit = False
    return buffer


def _unpin(address: int, device_index: int) -> None:
    with torch.cuda.device(device_index):  # Any thread may drop the last reference.
        torch.cuda.synchronize()  # A copy may still be using the buffer.
        torch.cuda.cudart().cudaHostUnregister(address)
