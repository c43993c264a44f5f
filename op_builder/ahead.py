"""Compiles a job's GPU kernels before its first step."""

from collections.abc import Iterable

import torch

from zerocore.op_builder import tables
from zerocore.op_builder.builders import PackBuilder
from zerocore.op_builder.interface import AdamSettings

_SETTINGS = AdamSettings(lr=0, beta1=0, beta2=0, eps=1, weight_decay=0, decoupled=True)


def compile_ahead(
    device: torch.device,
    dtypes: Iterable[tuple[torch.dtype, torch.dtype, torch.dtype]],
    adam_variants: Iterable[tables.AdamVariant],
) -> None:
    """Run each variant that a step needs on one element, so that backward does not compile.

    `dtypes` has, for each bucket, that of its weights, and those in which its gradients are sent
    and added up. This does nothing on a device without Triton kernels.
    """
    builder = PackBuilder(device)
    if not builder.target.is_gpu or not builder.is_compatible():
        return
    ops = builder.choose().ops
    for variant in dict.fromkeys(dtypes):
        weight, sent, summed = (torch.zeros(1, dtype=dtype, device=device) for dtype in variant)
        ops.pack(sent, [0], [weight], 1.0)
        ops.pack(summed, [0], [weight], 1.0)  # For micro-batches that are added up locally.
        ops.sum_squares([summed])
        ops.scale([summed], 1.0)
    segments = (tables.zero_segment(each, 1, device) for each in dict.fromkeys(adam_variants))
    ops.adam(list(segments), _SETTINGS, 1.0)
