"""One builder per op. It is told its target, and returns the best implementation that works."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch

from zerocore.accelerator import BuildTarget, get_accelerator
from zerocore.log import logger, warn_once
from zerocore.op_builder import host_library, reference
from zerocore.op_builder.host_library import BuildError
from zerocore.op_builder.host_ops import HostOps

if TYPE_CHECKING:
    from zerocore.op_builder.triton_compile import CompiledKernel


class Choice(NamedTuple):
    """Which implementation an op gets, and why."""

    implementation: str  # "C++", "Triton" or "torch".
    reason: str
    ops: Any  # Has the op as an attribute.
    is_fallback: bool = False  # There is a kernel for the target, but it cannot be built here.


class OpBuilder:
    """The methods are DeepSpeed's, plus `choose` and `compile_for`."""

    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]  # Set to 1, it turns a fallback into an error.
    OP: ClassVar[str]  # The field of Ops.
    HAS_GPU_KERNEL: ClassVar[bool] = True
    GPU_SOURCE: ClassVar[str] = "triton_kernels.py"

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or get_accelerator().device()
        self.target = get_accelerator().build_target(self.device)

    def absolute_name(self) -> str:
        return f"zerocore.op_builder.{self.NAME}"

    def sources(self) -> list[str]:
        if self.target.is_host:
            return [str(host_library.SOURCE)]
        return [str(Path(__file__).with_name(self.GPU_SOURCE))] * self.HAS_GPU_KERNEL

    def include_paths(self) -> list[str]:
        return [str(host_library.SOURCE_DIRECTORY)] if self.target.is_host else []

    def cxx_args(self) -> list[str]:
        return host_library.compiler_flags(self.target) if self.target.is_host else []

    def choose(self) -> Choice:
        if os.environ.get("ZEROCORE_REFERENCE_OPS") == "1":
            return _reference(self.device, "ZEROCORE_REFERENCE_OPS=1")
        if self.target.is_host or (self.target.is_gpu and self.HAS_GPU_KERNEL):
            return _kernels(self.target, self.device)
        return _reference(self.device, f"no kernel is written for {self.target}")

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether `load` returns a compiled kernel. It builds the kernel to find out."""
        choice = self.choose()
        if verbose:
            logger.info(f"{self.NAME}: {choice.implementation} ({choice.reason})")
        return choice.implementation != "torch"

    def load(self, verbose: bool = False) -> Any:
        """The op, with the signature that it has in `Ops`."""
        choice = self.choose()
        if choice.is_fallback:
            self._raise_if_required(choice.reason)
            if os.environ.get("LOCAL_RANK", "0") == "0":  # Nodes can differ, so each one speaks.
                warn_once(f"Using slower, plain torch ops on {self.device}: {choice.reason}.")
        if verbose:
            self.is_compatible(verbose)
        return getattr(choice.ops, self.OP)

    @classmethod
    def compile_for(cls, target: BuildTarget) -> Iterator["CompiledKernel"]:
        """Compile each dtype variant for a GPU, which need not be present."""
        from zerocore.op_builder.triton_compile import compile_variants

        return compile_variants(cls.OP, target) if cls.HAS_GPU_KERNEL else iter(())

    @classmethod
    def _raise_if_required(cls, reason: str) -> None:
        if os.environ.get(cls.BUILD_VAR) == "1":
            raise BuildError(f"{cls.BUILD_VAR}=1 requires a kernel, but {reason}.")


class SumSquaresBuilder(OpBuilder):
    NAME = OP = "sum_squares"
    BUILD_VAR = "DS_BUILD_SUM_SQUARES"


class ScaleBuilder(OpBuilder):
    NAME = OP = "scale"
    BUILD_VAR = "DS_BUILD_SCALE"


class FusedAdamBuilder(OpBuilder):
    NAME = "fused_adam"
    OP = "adam"
    BUILD_VAR = "DS_BUILD_FUSED_ADAM"
    GPU_SOURCE = "triton_adam.py"


class CPUAdamBuilder(FusedAdamBuilder):
    """Adam on host memory, whatever the accelerator."""

    NAME = "cpu_adam"
    BUILD_VAR = "DS_BUILD_CPU_ADAM"

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__(torch.device("cpu"))


class AccumulateBuilder(OpBuilder):
    NAME = OP = "accumulate"
    BUILD_VAR = "DS_BUILD_ACCUMULATE"
    HAS_GPU_KERNEL = False


class PackBuilder(OpBuilder):
    NAME = OP = "pack"
    BUILD_VAR = "DS_BUILD_PACK"


class ColumnsBuilder(OpBuilder):
    """ZenFlow's ops on columns, as one object."""

    NAME = OP = "columns"
    BUILD_VAR = "DS_BUILD_COLUMNS"


OP_BUILDERS = (
    SumSquaresBuilder,
    ScaleBuilder,
    FusedAdamBuilder,
    AccumulateBuilder,
    PackBuilder,
    ColumnsBuilder,
)
BUILDERS = {builder.__name__: builder for builder in (*OP_BUILDERS, CPUAdamBuilder)}


@functools.cache
def _kernels(target: BuildTarget, device: torch.device) -> Choice:
    """A target's ops share one library or module, so they are built, or fall back, together."""
    try:
        if target.is_host:
            library, description = host_library.load(target)
            return Choice("C++", description, HostOps(library))
        return Choice("Triton", f"compiled for {target} on first use", _triton_ops(device))
    except BuildError as error:
        return _reference(device, str(error))._replace(is_fallback=True)


def _triton_ops(device: torch.device) -> Any:
    try:
        from zerocore.op_builder.triton_ops import TritonOps

        # Triton needs a C compiler, Python's headers and a GPU that it knows. Only a launch tells.
        TritonOps(device).sum_squares([torch.zeros(1, dtype=torch.float32, device=device)])
    except Exception as error:
        raise BuildError(
            f"Triton cannot launch a kernel ({type(error).__name__}: {error}). It needs the triton "
            "package, a C compiler and Python's development headers"
        ) from error
    return TritonOps(device, functools.partial(_fall_back, device))


def _fall_back(device: torch.device, op: str, reason: str) -> None:
    (builder,) = (each for each in OP_BUILDERS if op == each.OP)
    builder._raise_if_required(reason)
    # Any rank speaks, since it may be the only one that failed.
    warn_once(
        f"Using the slower, plain torch `{op}` on {device}: {reason}. "
        f"{builder.BUILD_VAR}=1 makes this an error."
    )


def _reference(device: torch.device, reason: str) -> Choice:
    return Choice("torch", reason, reference.ops(device))
