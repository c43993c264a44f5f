"""`zerocore report`: the machine, the versions, and the implementation that each op gets."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Column, Table

import zerocore
from zerocore.accelerator import BuildTarget, get_accelerator, host
from zerocore.errors import ConfigError
from zerocore.op_builder import OP_BUILDERS, host_library

_PACKAGES = ("torch", "triton", "numpy", "pydantic", "safetensors")
_Row = tuple[str, ...]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="zerocore report",
        description="Print the machine, the versions, and the implementation that each op gets. "
        "This also builds the host kernels, unless they are cached.",
    )
    parser.add_argument(
        "--compile",
        metavar="ARCHITECTURES",
        type=_gpu_targets,
        help="instead compile every GPU kernel, for example for sm_80,sm_90,sm_100; needs no GPU",
    )
    targets = parser.parse_args(argv).compile
    if targets:
        if importlib.util.find_spec("triton") is None:
            parser.error("--compile needs Triton. Install it with `pip install triton`.")
        if os.environ.get("TRITON_INTERPRET") == "1":
            parser.error("--compile cannot work under TRITON_INTERPRET=1. Unset it.")
        return _compile(targets)

    try:
        get_accelerator()
    except ConfigError as error:
        parser.error(str(error))
    _print_section("Machine", _machine())
    _print_section("Versions", _versions())
    _print_section("Ops", _ops())
    return 0


def _gpu_targets(names: str) -> list[BuildTarget]:
    try:
        return [BuildTarget.for_gpu_architecture(name.strip()) for name in names.split(",")]
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _machine() -> Iterator[_Row]:
    accelerator = get_accelerator()
    yield "system", platform.platform()
    yield "processor", host.processor_model()
    yield "cores", f"{host.usable_cores()} usable of {os.cpu_count()}"
    yield "memory", f"{decimal(host.available_memory())} free of {decimal(host.total_memory())}"
    yield "accelerator", f"{accelerator.name}, with {accelerator.communication_backend_name()}"
    for index in range(accelerator.device_count()):
        target = accelerator.build_target(accelerator.device(index))
        if not target.is_host:
            model, memory = accelerator.device_model(index), accelerator.total_memory(index)
            yield accelerator.device_name(index), f"{model}, {target}, {decimal(memory)}"
    yield "build cache", str(host_library.cache_directory())


def _versions() -> Iterator[_Row]:
    yield "zerocore", f"{zerocore.__version__} in {Path(zerocore.__file__).parent}"
    yield "python", platform.python_version()
    for package in _PACKAGES:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed"
    yield from get_accelerator().library_versions().items()


def _ops() -> Iterator[_Row]:
    for device in dict.fromkeys([get_accelerator().device(), torch.device("cpu")]):
        for builder in OP_BUILDERS:
            choice = builder(device).choose()
            yield builder.OP, str(device), choice.implementation, choice.reason


def _print_section(title: str, rows: Iterable[_Row]) -> None:
    table = Table(Column(), Column(overflow="fold"), box=None, show_header=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.print(title, style="bold")
    console.print(Padding(table, (0, 0, 1, 1), expand=False))


def _compile(targets: list[BuildTarget]) -> int:
    """Print a line for each kernel. The status is 1 if any fails, spills or loads narrowly."""
    failed = []
    for target in targets:
        for builder in OP_BUILDERS:
            for kernel in builder.compile_for(target):
                figures = (
                    f"registers {kernel.registers}, spilled bytes {kernel.spilled_bytes}, "
                    f"128-bit loads {kernel.wide_loads}, 128-bit stores {kernel.wide_stores}"
                )
                is_good = (kernel.wide_loads or kernel.is_scattered) and not kernel.spilled_bytes
                detail = "\n" + textwrap.indent(kernel.error, "    ") if kernel.error else figures
                status = "ok" if is_good else "FAILED"
                print(f"{target!s:7} {kernel.name:36} {status:7} {detail}", flush=True)
                if not is_good:
                    failed.append(f"{kernel.name} for {target}")
    print(f"Failed: {', '.join(failed)}" if failed else "Every kernel compiled.")
    return int(bool(failed))
