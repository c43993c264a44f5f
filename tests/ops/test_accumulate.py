import functools
import math

import pytest
import torch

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
