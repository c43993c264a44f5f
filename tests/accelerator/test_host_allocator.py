"""Whether freed memory stays with the process, for the next step to reuse."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import torch
from zerocore import get_accelerator

accelerator = get_accelerator()
accelerator.cache_freed_memory()
before = accelerator.memory_allocated()
tensors = [torch.ones(2**22) for _ in range(8)]
del tensors
kept = accelerator.memory_allocated() - before
accelerator.empty_cache()
print(kept >> 20, accelerator.memory_allocated() - before >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators are left alone.")
@pytest.mark.parametrize(
    ("environment", "is_kept"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False)]
)
def test_freed_memory_is_kept_until_empty_cache(environment, is_kept):
    environment = os.environ | environment | {"ZEROCORE_ACCELERATOR": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    kept, left = map(int, output.split())
    assert kept >= 128 if is_kept else kept < 16
    assert left < 16
