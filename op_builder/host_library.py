"""Compiles csrc/ into a shared library, and keeps it in a cache that needs no lock.

Ranks that find no library each build their own and rename it into place. They all write the same
thing, and a reader sees a whole file or none, so a killed build leaves nothing to wait for.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from zerocore.accelerator import BuildTarget
from zerocore.cache import cache_directory
from zerocore.errors import ZerocoreError

SOURCE_DIRECTORY = Path(__file__).parent / "csrc"
SOURCE = SOURCE_DIRECTORY / "host_ops.cpp"

# No fast-math, so Inf and NaN propagate, and no fused multiply-add, so every processor and every
# position in a tensor gives the same bits.
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-math-errno", "-ffp-contract=off"]
_AVX2 = ["-mavx2", "-mf16c"]
_VECTOR_FLAGS = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw"]}
_BUILD_TIMEOUT_SECONDS = 300


class BuildError(ZerocoreError):
    """A kernel cannot be built here. The message gives the reason and the remedy."""


def compiler_flags(target: BuildTarget) -> list[str]:
    return _FLAGS + _VECTOR_FLAGS.get(target.vector_instructions, [])


def load(target: BuildTarget) -> tuple[ctypes.CDLL, str]:
    """The library for `target`, built unless it is cached, and a line that describes it."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *compiler_flags(target)]
    try:
        library, threads = _cached_or_built([*command, "-fopenmp"]), "OpenMP"
    except BuildError:
        library, threads = _cached_or_built(command), "one thread, as the compiler has no OpenMP"
    return library, f"{target.vector_instructions}, {threads}, built by {command[0]}"


def _cached_or_built(command: list[str]) -> ctypes.CDLL:
    # Nodes of different kinds may share the cache, through a home directory on the network.
    digest = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCE_DIRECTORY.iterdir()):
        digest.update(source.read_bytes())
    cached = cache_directory() / f"host_ops-{digest.hexdigest()[:16]}.so"
    with contextlib.suppress(OSError):  # Missing or damaged.
        return ctypes.CDLL(str(cached))
    with contextlib.suppress(OSError):  # A cache that cannot be written costs a build per run.
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            _build(command, Path(scratch)).replace(cached)
        return ctypes.CDLL(str(cached))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(_build(command, Path(scratch))))
    except OSError as error:
        raise BuildError(
            f"the built library cannot be stored or loaded ({error}). Set ZEROCORE_CACHE_DIR to "
            "a writable directory that allows executables"
        ) from error


def _build(command: list[str], directory: Path) -> Path:
    output = directory / "host_ops.so"
    remedy = "Install g++ or clang++, or name one in CXX"
    try:
        compiler = subprocess.run(
            [*command, str(SOURCE), "-o", str(output)],
            capture_output=True,
            errors="replace",
            timeout=_BUILD_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the C++ compiler did not run ({error}). {remedy}") from error
    if compiler.returncode:
        lines = compiler.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"exit {compiler.returncode}")
        raise BuildError(f"{command[0]} failed ({cause}). {remedy}")
    with output.open("rb") as file:
        os.fsync(file.fileno())  # Loading a library that a power cut left short would crash.
    return output
