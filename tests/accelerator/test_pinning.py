"""How CudaAccelerator pins large buffers, with a stand-in for the CUDA runtime."""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from zerocore.accelerator.cuda import CudaAccelerator
from zerocore.errors import ZerocoreError

NUMEL = 2**24 + 1


@pytest.fixture
def runtime(monkeypatch):
    calls = []
    runtime = SimpleNamespace(
        calls=calls,
        cudaError=SimpleNamespace(success=None),
        cudaGetErrorString=lambda status: status,
        cudaHostRegister=lambda address, size, flags: calls.append((address, size)),
        cudaHostUnregister=lambda address: calls.append(ctypes.string_at(address, 2)),
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("synchronize"))
    return runtime


def test_a_buffer_has_its_own_pages_which_a_fork_leaves_alone(runtime):
    buffer = CudaAccelerator().empty_host(NUMEL, torch.int16, pinned=True)
    address = buffer.data_ptr()
    assert runtime.calls == [(address, 2 * NUMEL)] and address % mmap.PAGESIZE == 0
    mapping = re.search(
        rf"(?ms)^{address:x}-.*?VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()
    )
    assert "dc" in mapping[1].split()


def test_it_is_unpinned_after_its_last_view_and_copy_but_before_it_is_unmapped(runtime):
    buffer = CudaAccelerator().empty_host(NUMEL, torch.int16, pinned=True)
    view = buffer[:1].fill_(0x4141)
    del buffer
    assert len(runtime.calls) == 1
    del view
    assert runtime.calls[1:] == ["synchronize", b"AA"]


def test_a_refusal_names_the_setting(runtime):
    runtime.cudaHostRegister = lambda *_: "out of memory"
    with pytest.raises(ZerocoreError, match=r"out of memory.*pin_memory"):
        CudaAccelerator().empty_host(NUMEL, torch.int16, pinned=True)
