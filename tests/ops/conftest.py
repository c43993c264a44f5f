import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from zerocore.accelerator import get_accelerator
from zerocore.op_builder import ScaleBuilder, host_library, reference
from zerocore.op_builder.host_ops import HostOps
from zerocore.op_builder.triton_ops import TritonOps

HOST = torch.device("cpu")


def implementations():
    # Triton reads the variable when it is imported, so test_triton.py starts a pytest with it.
    if os.environ.get("TRITON_INTERPRET") == "1":
        return ["interpreted"]
    widest = get_accelerator().build_target(HOST).vector_instructions
    names = ["torch", "baseline", "avx2", "avx512"]
    names = names[: names.index(widest) + 1]
    return names if get_accelerator().device() == HOST else [*names, "gpu"]


@pytest.fixture(scope="session", params=implementations())
def implementation(request):
    """Each implementation that can run here, as `ops` and the `device` of their tensors."""
    device = get_accelerator().device() if request.param == "gpu" else HOST
    if request.param == "torch":
        ops = reference.ops(HOST)
    elif request.param == "gpu":
        assert ScaleBuilder(device).choose().implementation == "Triton"
        ops = TritonOps(device)  # Unlike `ops_for`, it never falls back.
    elif request.param == "interpreted":
        ops = TritonOps(HOST)
    else:
        target = replace(get_accelerator().build_target(HOST), vector_instructions=request.param)
        ops = HostOps(host_library.load(target)[0])
    return SimpleNamespace(ops=ops, device=device)


@pytest.fixture
def ops(implementation):
    return implementation.ops


@pytest.fixture
def device(implementation):
    return implementation.device


@pytest.fixture
def random(device):
    """Makes seeded tensors that start `offset` elements into a buffer, between guard elements."""
    generator = torch.Generator().manual_seed(0)
    guards = []

    def make(length, dtype=torch.float32, offset=0):
        start = 16 + offset
        buffer = torch.randn(start + length + 16, generator=generator).to(device, dtype)
        guards.extend((guard, guard.clone()) for guard in (buffer[:start], buffer[-16:]))
        return buffer[start : start + length]

    yield make
    assert all(torch.equal(*pair) for pair in guards), "an op wrote outside its tensors"


@pytest.fixture(scope="session")
def start_python():
    """Starts Python in the repository with extra environment variables, its output piped."""
    processes = []

    def start(*arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()
