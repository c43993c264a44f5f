import itertools
import math

import pytest
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize(("target", "source"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_sources_land_scaled_at_their_offsets(ops, random, target, source):
    sources = [random(length, source, offset=1) for length in (5, 0, 66_001, 12)]
    sources[3] = sources[3].view(3, 4)
    offsets = [1, 16, 16, 66_030]
    flat = random(66_050, target)
    expected = flat.clone()
    for offset, values in zip(offsets, sources, strict=True):
        expected[offset : offset + values.numel()] = values.flatten().double() * 4
    assert math.isfinite(ops.pack(flat, offsets, sources, 4.0))
    torch.testing.assert_close(flat, expected)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e38])
def test_the_result_tells_whether_all_were_finite(ops, random, value):
    sources = [random(70_000), random(3)]
    sources[0][69_999] = value
    probe = ops.pack(random(70_003), [0, 70_000], sources, 0.5)
    assert math.isfinite(probe) == math.isfinite(value)
