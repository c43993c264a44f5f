import functools
import math

import pytest
import torch

from zerocore.errors import UsageError
from zerocore.op_builder import Unpacked

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("total_dtype", DTYPES, ids=str)
def test_parts_are_summed_in_order_and_rounded_once(ops, random, total_dtype, overwrite):
    for part_dtype in DTYPES:
        wide = torch.float64 if torch.float64 in (total_dtype, part_dtype) else torch.float32
        for length, count in [(0, 2), (5, 1), (1031, 5), (66_001, 2)]:
            total = random(length, total_dtype, offset=1)
            parts = [random(length, part_dtype, offset) for offset in range(count)]
            originals = [part.clone() for part in parts]
            expected = functools.reduce(torch.add, (part.to(wide) for part in parts))
            if overwrite:
                total.fill_(math.nan)
            else:
                expected = total.to(wide) + expected
            ops.accumulate(total, parts, overwrite)
            assert torch.equal(total, expected.to(total_dtype))
            assert all(map(torch.equal, parts, originals))


def test_total_may_be_one_of_the_parts(ops, random):
    first, total, last = (random(1031) for _ in range(3))
    expected = first + total + last
    ops.accumulate(total, [first, total, last], True)
    assert torch.equal(total, expected)


def test_no_parts_sum_to_zero(ops, random):
    total = random(9).fill_(1)
    ops.accumulate(total, [], False)
    assert total.tolist() == [1] * 9
    ops.accumulate(total, [], True)
    assert total.tolist() == [0] * 9


def test_inf_and_nan_propagate(ops, device):
    parts = torch.tensor([[math.inf, math.inf, 1], [1, -math.inf, math.nan]], device=device)
    total = torch.zeros(3, dtype=torch.bfloat16, device=device)
    ops.accumulate(total, list(parts), False)
    assert str(total.tolist()) == "[inf, nan, nan]"


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("wire_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_an_unpacked_part_counts_as_the_buffer_it_stands_for(
    ops, random, position, wire_dtype, overwrite
):
    length, offsets, shapes = 140_000, [3, 40, 1071, 1071], [(5, 7), (1031,), (0,), (2, 66_001)]
    wide = torch.float64 if wire_dtype == torch.float64 else torch.float32
    for source_dtype in {wire_dtype, *DTYPES[:3]}:
        sources = [random(math.prod(shape), source_dtype).view(shape) for shape in shapes]
        buffer = random(length, wire_dtype).zero_()
        for offset, source in zip(offsets, sources, strict=True):
            buffer[offset : offset + source.numel()] = source.flatten().to(wide) * 0.3
        others = [random(length, wire_dtype) for _ in range(2)]
        total = random(length, wide)
        expected = total.clone()
        for result, part in [
            (total, Unpacked(offsets, sources, 0.3, wire_dtype)),
            (expected, buffer),
        ]:
            probe = ops.accumulate(
                result, [*others[:position], part, *others[position:]], overwrite
            )
            assert math.isfinite(probe)
        assert torch.equal(total, expected)


@pytest.mark.parametrize("value", [math.inf, math.nan, 3e38])
def test_the_probe_sees_only_the_unpacked_part(ops, random, value):
    clean, poisoned = random(70_003), random(70_003)
    poisoned[-1] = value
    for own, other in [(clean, poisoned), (poisoned, clean)]:
        parts = [other, Unpacked([0], [own], 4.0, torch.float32)]
        probe = ops.accumulate(random(70_003), parts, True)
        assert math.isfinite(probe) == own.isfinite().all()


def test_sources_must_fit_the_total(ops, random):
    with pytest.raises((UsageError, RuntimeError)):
        ops.accumulate(random(9), [Unpacked([5], [random(5)], 1.0, torch.float32)], True)
