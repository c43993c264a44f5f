"""Tensors as bytes, and safetensors headers.

The safetensors library writes a file from tensors that are all in host memory. With the header
made here, the data can follow a chunk at a time.
"""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zerocore.op_builder import SplitMaster

#: The dtypes that safetensors has, with its names for them.
CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def dtype_name(dtype: torch.dtype) -> str:
    """'float32' for torch.float32."""
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in (*CODES, torch.complex128)}


def is_dense(value: Any) -> bool:
    """Whether `value` is a tensor that its shape, dtype and flat elements describe in full."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and dtype_name(value.dtype) in DTYPES
    )


def flatten(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order, with a complex number as two reals."""
    tensor = tensor.detach().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


class LazyMaster:
    """Stands for a split master's fp32 tensor in a `Slice`. Only a copy to the host joins it."""

    dtype, itemsize = torch.float32, 4

    def __init__(self, master: SplitMaster) -> None:
        self._master, self.shape = master, master.remainder.shape
        self.nbytes = len(self) * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, elements: slice) -> "LazyMaster":
        return LazyMaster(self._master.cut(elements.start, elements.stop))

    def detach(self) -> "LazyMaster":
        return self

    def to(self, device: str, copy: bool = False) -> torch.Tensor:
        return self._master.join().to(device)


def as_bytes(flat: torch.Tensor) -> memoryview:
    """The bytes of a flat tensor: its own memory if that is contiguous and on the host."""
    host = flat.detach().to("cpu").contiguous()
    return host.as_strided((len(host),), (1,)).view(torch.uint8).numpy().data


def safetensors_header(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: Mapping[str, str]
) -> bytes:
    """The start of a file in which these tensors follow, in this order."""
    header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": CODES[dtype], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
