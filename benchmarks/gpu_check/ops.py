"""The device's kernels against their definition in plain torch."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from unittest import mock

import torch
from torch.testing import assert_close

from benchmarks.gpu_check.findings import PASSED, SKIPPED, Finding, Job
from benchmarks.kernels import ADAMW
from zerocore import get_accelerator
from zerocore.op_builder import (
    OP_BUILDERS,
    AdamSegment,
    FusedAdamBuilder,
    Quantized,
    SplitMaster,
    ops_for,
    reference,
    tables,
)
from zerocore.op_builder.columns import ColumnMap, ColumnSegment, Strip

LENGTHS = (0, 1, 511, 1024, 16_385, 100_003)  # Around the kernels' blocks and chunks.
PERIOD = 1_000_003  # Odd, so that an offset which wraps at a power of two finds other values.
# A kernel that fell back would agree with the reference, and pass.
NO_FALLBACK = {builder.BUILD_VAR: "1" for builder in OP_BUILDERS}


def kernels(job: Job) -> Iterator[Finding]:
    with mock.patch.dict(os.environ, NO_FALLBACK):
        yield from _kernels(tables.ADAM_VARIANTS[:: 4 if job.is_small else 1])


def huge_tensor(job: Job) -> Iterator[Finding]:
    with mock.patch.dict(os.environ, NO_FALLBACK):
        yield from _huge_tensor(job)


def _kernels(adam_variants: Sequence[tables.AdamVariant]) -> Iterator[Finding]:
    device = get_accelerator().device()
    choice = FusedAdamBuilder(device).choose()
    assert choice.implementation != "torch", f"There are no kernels to check: {choice.reason}"
    implementations = ops_for(device), reference.ops(device)
    for variant, offset in itertools.product(adam_variants, (0, 1)):
        squares, segments = zip(
            *(_step(ops, variant, offset) for ops in implementations), strict=True
        )
        assert_close(*squares)
        assert_rounded_alike(*segments)
    for dtype in tables.DTYPES:
        assert_close(*(_move_columns(ops, dtype) for ops in implementations))
    for (target, source), offset in itertools.product(tables.PACK_VARIANTS, (0, 1)):
        # The largest value overflows when it is scaled, which the probe must not show.
        for value in (torch.finfo(source).max, -math.inf, math.nan):
            results = (_pack(ops, target, source, offset, value) for ops in implementations)
            assert_close(*results, rtol=0, atol=0, equal_nan=True)
    yield Finding(PASSED, f"{choice.implementation}, every dtype, aligned and not")


def _huge_tensor(job: Job) -> Iterator[Finding]:
    """Each row repeats the first, so the reference has to compute only that one."""
    accelerator, rows = get_accelerator(), 3 if job.is_small else 2**31 // PERIOD + 2
    ops, plain = ops_for(accelerator.device()), reference.ops(accelerator.device())
    size = f"{rows * PERIOD:,} elements"

    def assert_repeats(huge: torch.Tensor, row: torch.Tensor) -> None:
        assert_close(tuple(huge.view(-1, PERIOD).aminmax(dim=0)), (row, row))

    variant = tables.AdamVariant(torch.bfloat16, torch.float32, torch.bfloat16, torch.float32)
    row = random_segment(variant, PERIOD, accelerator.device())
    gradient = row.grad.repeat(rows)
    assert_close(ops.sum_squares([gradient]), rows * plain.sum_squares([row.grad]))
    ops.scale([gradient], 0.5)
    plain.scale([row.grad], 0.5)
    assert_repeats(gradient, row.grad)
    flat, packed = gradient.new_zeros((rows + 1) * PERIOD), torch.empty_like(row.grad)
    assert math.isfinite(ops.pack(flat, [0, len(gradient)], [gradient, row.grad], 0.3))
    plain.pack(packed, [0], [row.grad], 0.3)
    assert_repeats(flat, packed)
    del flat
    accelerator.empty_cache()  # Or Adam would find too little memory free.
    yield Finding(PASSED, size, "norm, scale and pack")

    state = (row.master, row.exp_avg, row.exp_avg_sq, row.weight)
    needed = rows * sum(tensor.nbytes for tensor in state)
    if 1.1 * needed > accelerator.available_memory():
        yield Finding(SKIPPED, f"needs {needed / 2**30:.0f} GiB more", "Adam")
        return
    master, *others = (tensor.repeat(rows) for tensor in state)
    ops.adam([AdamSegment(master, gradient, *others, row.step)], ADAMW, 0.25)
    plain.adam([row], ADAMW, 0.25)
    for huge, expected in zip((master, *others), state, strict=True):
        assert_repeats(huge, expected)
    yield Finding(PASSED, size, "Adam")


def _random(length: int, dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
    return torch.randn(offset + length, device=get_accelerator().device()).to(dtype)[offset:]


def random_segment(
    variant: tables.AdamVariant, length: int, device: torch.device, offset: int = 0
) -> AdamSegment:
    """The same values at every call, starting `offset` elements after an aligned address."""

    def shifted(tensor):
        return (
            tensor.new_zeros(offset + len(tensor))[offset:] if torch.is_tensor(tensor) else tensor
        )

    segment = AdamSegment(*map(shifted, tables.zero_segment(variant, length, device)))
    generator = torch.Generator(device).manual_seed(length)
    master, grad, *moments = torch.randn(4, length, generator=generator, device=device)
    moments[1].abs_()
    segment.grad.copy_(grad)
    if segment.ties is not None:
        SplitMaster(segment.weight, segment.master, segment.ties).write(master)
    else:
        segment.master.copy_(master)
        if segment.weight is not None:
            segment.weight.copy_(master)
    for stored, values in zip(_moments(segment), moments, strict=True):
        stored.write(values) if segment.scales else stored.copy_(values)
    return segment


def decoded(segment: AdamSegment) -> tuple[torch.Tensor, ...]:
    """The master weights and both moments, in fp32."""
    master = segment.master
    if segment.ties is not None:
        master = SplitMaster(segment.weight, master, segment.ties).join()
    moments = (each.decode() if segment.scales else each.float() for each in _moments(segment))
    return master.float(), *moments


def assert_rounded_alike(actual: Sequence[AdamSegment], expected: Sequence[AdamSegment]) -> None:
    """An error in fp32's last bit may tip a few elements of narrower state to their neighbour."""
    spacings = {torch.bfloat16: 2**-7, torch.int8: 2**-3, torch.uint8: 2**-4}
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close((ours.grad, ours.weight), (theirs.grad, theirs.weight), equal_nan=True)
        stored = ours.master, ours.exp_avg, ours.exp_avg_sq
        for each, got, wanted in zip(stored, decoded(ours), decoded(theirs), strict=True):
            rtol = spacings.get(each.dtype, 1.3e-6)
            assert_close(got, wanted, rtol=rtol, atol=1e-5, equal_nan=True)
            tipped = ~torch.isclose(got, wanted, rtol=1.3e-6, atol=1e-5, equal_nan=True)
            assert tipped.sum() <= 1 + len(got) // 5000, f"{tipped.sum()} were rounded otherwise"


def _moments(segment: AdamSegment) -> list:
    moments = [segment.exp_avg, segment.exp_avg_sq]
    return [*map(Quantized, moments, segment.scales)] if segment.scales else moments


def _step(ops, variant: tables.AdamVariant, offset: int) -> tuple:
    segments = [
        random_segment(variant, length, get_accelerator().device(), offset)._replace(step=step)
        for step, length in enumerate(LENGTHS, start=1)
    ]
    gradients = [segment.grad for segment in segments]
    squares = ops.sum_squares(gradients)
    ops.scale(gradients, 0.5)
    ops.adam(segments, ADAMW, 0.3)
    return squares, segments


def _pack(ops, target: torch.dtype, source: torch.dtype, offset: int, value: float) -> tuple:
    get_accelerator().manual_seed(0)
    sources = [_random(length, source, offset) for length in LENGTHS]
    sources[-1][50_000] = value
    *offsets, room = itertools.accumulate((length // 8 * 8 + 8 for length in LENGTHS), initial=0)
    flat = _random(room, target)
    probe = ops.pack(flat, offsets, sources, 1.7)
    # As in backward, the sources' memory is taken again while the kernel may still be queued.
    sources.clear()
    sources += (flat.new_full((offset + length,), math.nan, dtype=source) for length in LENGTHS)
    return flat, math.isfinite(probe)


def _move_columns(ops, dtype: torch.dtype) -> tuple:
    get_accelerator().manual_seed(0)
    width, elements = 77, range(30, 100_000)  # It starts and ends in the middle of a row.
    flat = _random(len(elements), dtype)
    columns = ColumnMap([Strip(0, elements, torch.arange(width) % 3 == 1)], len(flat))
    packed, sums = flat.new_empty(columns.length), flat.new_zeros(width, dtype=torch.float64)
    ops.columns.gather(packed, flat, columns)
    ops.columns.scatter(packed * 2, flat, columns)
    ops.columns.sum_squares([ColumnSegment(flat, elements.start, sums)])
    return packed, flat, sums
