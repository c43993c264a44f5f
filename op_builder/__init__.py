"""The ops on the step's hot path, and the builders that choose and compile them."""

import functools

import torch

from zerocore.op_builder.ahead import compile_ahead
from zerocore.op_builder.builders import (
    BUILDERS,
    OP_BUILDERS,
    AccumulateBuilder,
    ColumnsBuilder,
    CPUAdamBuilder,
    FusedAdamBuilder,
    OpBuilder,
    PackBuilder,
    ScaleBuilder,
    SumSquaresBuilder,
)
from zerocore.op_builder.interface import AdamSegment, AdamSettings, Ops, Part, Probe, Unpacked
from zerocore.op_builder.quantized import Quantized
from zerocore.op_builder.split_master import SplitMaster

__all__ = [
    "BUILDERS",
    "OP_BUILDERS",
    "AccumulateBuilder",
    "AdamSegment",
    "AdamSettings",
    "CPUAdamBuilder",
    "ColumnsBuilder",
    "FusedAdamBuilder",
    "OpBuilder",
    "Ops",
    "PackBuilder",
    "Part",
    "Probe",
    "Quantized",
    "ScaleBuilder",
    "SplitMaster",
    "SumSquaresBuilder",
    "Unpacked",
    "compile_ahead",
    "ops_for",
]


@functools.cache
def ops_for(device: torch.device) -> Ops:
    """The fastest working ops for tensors on `device`, built on first use."""
    adam_builder = CPUAdamBuilder if device.type == "cpu" else FusedAdamBuilder
    return Ops(
        sum_squares=SumSquaresBuilder(device).load(),
        scale=ScaleBuilder(device).load(),
        adam=adam_builder(device).load(),
        accumulate=AccumulateBuilder(device).load(),
        pack=PackBuilder(device).load(),
        columns=ColumnsBuilder(device).load(),
    )
