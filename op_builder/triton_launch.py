"""Launches an op's Triton kernels, and tells the op when it has to use the reference instead.

Note [A failed launch has written nothing]
Triton compiles, loads and queues a kernel in that order, and raises only before it is queued. So
the reference can take over the tensors of that launch. It must not be given those of the call's
earlier launches, which are done.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zerocore.accelerator import get_accelerator
from zerocore.op_builder import tables
from zerocore.op_builder.triton_cache import own_cache
from zerocore.op_builder.triton_kernels import OPTIONS

#: Gets an op's name and why its kernel cannot run. If it returns, the reference runs.
OnFailure = Callable[[str, str], None]


class Launcher:
    """For one op. After a failure it launches no more, or every step would compile again."""

    def __init__(self, op: str, device: torch.device, on_failure: OnFailure | None) -> None:
        self._op, self._device, self._on_failure = op, device, on_failure
        self._compiled: set[tuple[Any, ...]] = set()
        self._failure: str | None = None

    def __call__(self, kernel: Any, table: tables.Table, *arguments: Any) -> bool:
        """Send the table to the device, then `run`."""
        # From pinned memory the copy does not wait for the device, and torch keeps that memory
        # from reuse until the copy is done.
        pinned = get_accelerator().pin_memory(torch.from_numpy(table.rows))
        return self.run(
            kernel, pinned.to(self._device, non_blocking=True), table.chunks, *arguments
        )

    def run(self, kernel: Any, rows: Tensor, chunks: int, *arguments: Any) -> bool:
        """Whether the kernel was queued on the current stream."""
        if self._failure is None:
            variant = (kernel.fn, *map(_specialization, arguments))
            # The cache is a setting of the whole process, so it is changed only for a compile.
            cache = contextlib.nullcontext() if variant in self._compiled else own_cache()
            try:
                with cache, torch.accelerator.device_index(self._device.index):
                    kernel[(chunks,)](rows, len(rows), *arguments, **OPTIONS)
            except Exception as error:  # Each stage of the compiler raises a type of its own.
                if self._on_failure is None:
                    raise
                # Only text is kept, since a traceback would keep the tensors alive.
                self._failure = (
                    f"Triton cannot compile or launch {kernel.fn.__name__} "
                    f"({type(error).__name__}: {error})"
                )
            else:
                self._compiled.add(variant)
                return True
        assert self._on_failure is not None
        self._on_failure(self._op, self._failure)
        return False


def _specialization(argument: Any) -> Any:
    """What about an argument makes Triton compile a kernel again."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return float if isinstance(argument, float) else argument
