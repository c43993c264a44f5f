"""Compiles the Triton kernels to machine code for a GPU that need not be present."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from zerocore.accelerator import BuildTarget
from zerocore.op_builder import tables, triton_adam, triton_columns, triton_kernels
from zerocore.op_builder.triton_cache import own_cache
from zerocore.op_builder.triton_ops import triton_dtype

_WARP_SIZE = 32
_128_BITS = r"\S*\.(?:v4\.\w32|v2\.\w64)"  # The end of a PTX instruction's name.
# As a launch passes them. All other arguments are floats or dtypes.
ARGUMENT_TYPES = {
    "table": "*i64",
    "count": "i32",
    "sums": "*fp64",
    "indices": "*i32",
    "probe": "*i32",
}


@dataclass(frozen=True)
class CompiledKernel:
    """One dtype variant of a kernel, with figures from its PTX and cubin, or else the error."""

    name: str
    error: str | None = None
    registers: int = 0
    spilled_bytes: int = 0
    wide_loads: int = 0  # 128-bit loads from global memory.
    wide_stores: int = 0
    is_scattered: bool = False  # It visits single elements, so it can have no wide accesses.


class _Variant(NamedTuple):
    kernel: Any
    label: str
    constants: tuple[Any, ...]  # The kernel's last arguments.
    types: Mapping[str, str] = ARGUMENT_TYPES


def compile_variants(op: str, target: BuildTarget) -> Iterator[CompiledKernel]:
    """Every variant of `op` that can be launched."""
    special = {"adam": _adam_variants, "columns": _column_variants}
    for variant in special[op]() if op in special else _dtype_variants(op):
        name = f"{variant.kernel.__name__}[{variant.label}]"
        try:
            yield replace(
                _inspect(name, _compile(variant, target).asm), is_scattered=op == "columns"
            )
        except Exception as error:  # Each stage of the compiler raises a type of its own.
            yield CompiledKernel(name, error=f"{type(error).__name__}: {error}")


def _dtype_variants(op: str, module: ModuleType = triton_kernels) -> Iterator[_Variant]:
    for dtypes in tables.PACK_VARIANTS if op == "pack" else [(each,) for each in tables.DTYPES]:
        yield _Variant(getattr(module, op), _label(*dtypes), tuple(map(triton_dtype, dtypes)))


def _adam_variants() -> Iterator[_Variant]:
    masters = {torch.int16: ",split", torch.bfloat16: ",bf16_master"}
    moments = {torch.int8: ",int8_moments", torch.bfloat16: ",bf16_moments"}
    for each in tables.ADAM_VARIANTS:
        label = _label(each.grad, each.weight)
        label += masters.get(each.master, "") + moments.get(each.moments, "")
        yield _Variant(triton_adam.adam, label, tuple(map(triton_dtype, each)))


def _label(*dtypes: Any) -> str:
    return ",".join(triton_dtype(dtype).name for dtype in dtypes if dtype)


def _column_variants() -> Iterator[_Variant]:
    yield from _dtype_variants("column_squares", triton_columns)
    for bits, way in itertools.product(("i32", "i16"), ("gather", "scatter")):
        types = ARGUMENT_TYPES | dict.fromkeys(("packed", "flat"), f"*{bits}")
        yield _Variant(triton_columns.move_columns, f"{bits},{way}", (way == "gather",), types)


@own_cache()
def _compile(variant: _Variant, target: BuildTarget) -> Any:
    kernel = variant.kernel
    names = kernel.arg_names
    constants = dict(zip(names[-len(variant.constants) :], variant.constants, strict=True))
    signature = {name: variant.types.get(name, "fp32") for name in names}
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
