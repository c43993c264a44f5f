"""Compiles the Triton kernels to machine code for a GPU that need not be present."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from zerocore.accelerator import BuildTarget
from zerocore.op_builder import tables, triton_kernels
from zerocore.op_builder.triton_ops import triton_dtype

_WARP_SIZE = 32
_128_BITS = r"\S*\.(?:v4\.\w32|v2\.\w64)"  # The end of a PTX instruction's name.
# As a launch passes them. All other arguments are floats or dtypes.
ARGUMENT_TYPES = {"table": "*i64", "count": "i32", "sums": "*fp64"}


@dataclass(frozen=True)
class CompiledKernel:
    """One dtype variant of a kernel, with figures from its PTX and cubin, or else the error."""

    name: str
    error: str | None = None
    registers: int = 0
    spilled_bytes: int = 0
    wide_loads: int = 0  # 128-bit loads from global memory.
    wide_stores: int = 0


def compile_variants(op: str, target: BuildTarget) -> Iterator[CompiledKernel]:
    """Every variant of `op` that can be launched."""
    variants = tables.ADAM_VARIANTS if op == "adam" else [(dtype,) for dtype in tables.DTYPES]
    for dtypes in variants:
        name = f"{op}[{','.join(triton_dtype(dtype).name for dtype in dtypes if dtype)}]"
        try:
            yield _inspect(name, _compile(op, dtypes, target).asm)
        except Exception as error:  # Each stage of the compiler raises a type of its own.
            yield CompiledKernel(name, error=f"{type(error).__name__}: {error}")


def _compile(op: str, dtypes: tuple[torch.dtype | None, ...], target: BuildTarget) -> Any:
    kernel = getattr(triton_kernels, op)
    names = kernel.arg_names
    constants = dict(zip(names[-len(dtypes) :], map(triton_dtype, dtypes), strict=True))
    signature = {name: ARGUMENT_TYPES.get(name, "fp32") for name in names}
    signature |= dict.fromkeys(constants, "constexpr")
    # A launch finds torch's allocations aligned, and compiles for that.
    pointers = [(place,) for place, name in enumerate(names) if signature[name].startswith("*")]
    attributes = {pointer: [["tt.divisibility", 16]] for pointer in pointers}
    return triton.compile(
        ASTSource(kernel, signature, constants, attributes),
        target=GPUTarget(target.kind, target.capability, _WARP_SIZE),
        options=triton_kernels.OPTIONS,
    )


def _inspect(name: str, code: dict[str, Any]) -> CompiledKernel:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        listing = subprocess.check_output(command, text=True)
    usage = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", listing)}
    return CompiledKernel(
        name,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        wide_loads=len(re.findall(rf"\bld\.global{_128_BITS}", code["ptx"])),
        wide_stores=len(re.findall(rf"\bst\.global{_128_BITS}", code["ptx"])),
    )
