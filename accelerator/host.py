"""The machine that this process runs on: its processor, cores and memory."""

import contextlib
import ctypes
import functools
import math
import os
import re
from pathlib import Path
from typing import Any

import cpuinfo
import psutil
import torch

from zerocore.accelerator import cgroup

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_LARGEST_MMAP_THRESHOLD, _LEAN_THRESHOLD = 32 * 2**20, 2**16


@functools.cache
def _processor() -> dict[str, Any]:
    return cpuinfo.get_cpu_info()  # About a second, in a child process.


def processor_model() -> str:
    return _processor().get("brand_raw") or _processor()["arch_string_raw"]


def vector_instructions() -> str:
    """The widest instruction set that the host kernels can use: avx512, avx2 or baseline.

    torch knows it already, so that no rank waits for py-cpuinfo, and lets ATEN_CPU_CAPABILITY
    lower it.
    """
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in ("avx512", "avx2") else "baseline"


def usable_cores() -> int:
    allowed = len(psutil.Process().cpu_affinity())
    return max(1, math.floor(min(allowed, cgroup.core_limit())))


def cores_near(pci_address: str, devices: Path = Path("/sys/bus/pci/devices")) -> frozenset[int]:
    """The cores of a PCI device's NUMA node. It is empty where the system does not tell."""
    try:
        mask = int((devices / pci_address / "local_cpus").read_text().replace(",", ""), 16)
    except (OSError, ValueError):
        return frozenset()
    return frozenset(core for core in range(mask.bit_length()) if mask >> core & 1)


def total_memory() -> int:
    return int(min(psutil.virtual_memory().total, cgroup.memory_limit()))


def available_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroup.memory_left()))


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_memory() -> int:
    # Unlike ru_maxrss, this one can be reset and is not inherited from the launcher.
    peak = re.search(rb"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_bytes())
    return 1024 * int(peak[1]) if peak else resident_memory()


def reset_peak_resident_memory() -> None:
    with contextlib.suppress(OSError):  # Not every sandbox allows it.
        Path("/proc/self/clear_refs").write_text("5")


def keep_free_memory(enabled: bool = True) -> None:
    """Have glibc keep freed pages for reuse, unless the environment sets its thresholds.

    It would otherwise return each step's activations and gradients, and fault them in again.
    Unless `enabled` it does return them, and so leaves no holes in its heap.
    """
    variables = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
    is_set = "_threshold" in os.environ.get("GLIBC_TUNABLES", "") or os.environ.keys() & variables
    libc = ctypes.CDLL(None)
    if not is_set and hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if enabled else _LEAN_THRESHOLD)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD if enabled else _LEAN_THRESHOLD)


def release_free_memory() -> None:
    """Have glibc return the pages of freed allocations to the system."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
