"""A split master against a whole one, to the bit. test_triton.py reruns this file on Triton's."""

import itertools
from dataclasses import replace

import pytest
import torch

from zerocore.op_builder import AdamSegment, AdamSettings, SplitMaster, reference, triton_kernels
from zerocore.op_builder.triton_ops import TritonOps

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
ADAMW = AdamSettings(lr=0.01, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.1, decoupled=True)
STANDSTILL = replace(ADAMW, lr=0)
LOW_HALVES = [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
# Zero, subnormals, an even and an odd weight, the largest two, Inf and NaN; with either sign.
MAGNITUDES = [0, 1, 0x7F, 0x3F80, 0x3F81, 0x7F7E, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF]
HIGH_HALVES = [*MAGNITUDES, *(0x8000 | each for each in MAGNITUDES)]


def floats(high_halves):
    bits = torch.tensor(high_halves)[:, None] << 16 | torch.tensor(LOW_HALVES)
    return bits.flatten().int().view(FP32)


def split(master):
    weight, remainder = (torch.empty_like(master, dtype=dtype) for dtype in (BF16, torch.int16))
    parts = SplitMaster(weight, remainder, master.new_empty(-(-len(master) // 8)).byte())
    parts.write(master)
    return parts


def assert_same_bits(actual, expected):
    is_number = ~expected.isnan()
    assert torch.equal(actual.isnan(), ~is_number)
    assert torch.equal(actual[is_number].view(torch.uint8), expected[is_number].view(torch.uint8))


def segment_pair(random, length, offset, grad=FP32):
    """A whole and a split segment. A third of the masters are ties, and some are special."""
    master, exp_avg, exp_avg_sq = (random(length, FP32, offset) for _ in range(3))
    master.view(torch.int32)[::3].bitwise_and_(-0x10000).bitwise_or_(0x8000)
    special = floats(HIGH_HALVES)[: length // 2]
    master[len(special) : 2 * len(special)] = special
    moments = exp_avg, exp_avg_sq.abs_()
    whole = AdamSegment(master, random(length, grad, offset), *moments, master.bfloat16(), 1)

    weight, remainder = (random(length, dtype, offset) for dtype in (BF16, torch.int16))
    parts = SplitMaster(weight, remainder, random(-(-length // 8), torch.uint8, offset))
    parts.write(master)
    moments = (random(length, FP32, offset).copy_(each) for each in moments)
    return whole, AdamSegment(remainder, whole.grad, *moments, weight, 1, parts.ties)


def assert_same_state(parts, whole):
    assert_same_bits(SplitMaster(parts.weight, parts.master, parts.ties).join(), whole.master)
    for name in ("weight", "exp_avg", "exp_avg_sq"):
        assert_same_bits(getattr(parts, name), getattr(whole, name))


def test_every_weight_with_each_edge_of_the_remainder_round_trips():
    master = floats(range(2**16))[:-3]
    parts = split(master)
    assert_same_bits(parts.weight, master.bfloat16())
    assert_same_bits(parts.join(), master)
    assert_same_bits(parts.cut(808, 2001).join(), master[808:2001])


@pytest.mark.parametrize("grad", [FP32, BF16, FP16], ids=str)
def test_adam_gives_the_bits_of_a_whole_master(ops, random, grad):
    shapes = [(0, 0), (13, 3), (1031, 0)] if grad == FP32 else [(300, 1)]
    pairs = [segment_pair(random, *shape, grad) for shape in shapes]
    # The first step leaves the ties as they are, and the second makes their bits stale.
    for settings in (STANDSTILL, ADAMW):
        ops.adam([*itertools.chain(*pairs)], settings, 0.37)
        for whole, parts in pairs:
            assert_same_state(parts, whole)


def test_adam_over_a_chunk(ops, random):
    chunk = triton_kernels.CHUNK.value if isinstance(ops, TritonOps) else 2**16
    whole, parts = segment_pair(random, chunk + 19, 0)
    ops.adam([whole, parts], STANDSTILL, 1.0)
    assert_same_state(parts, whole)


@pytest.mark.parametrize("stale", [0, 255])
def test_adam_writes_the_bits_of_new_ties(ops, device, stale):
    master = 1 + torch.arange(1031, device=device) % 101 / 256
    parts = split(master + 2**-9)
    parts.ties.fill_(stale)
    ones = torch.ones(3, len(master), device=device)
    settings = AdamSettings(2**-9, beta1=0, beta2=0, eps=0, weight_decay=0, decoupled=True)
    ops.adam([AdamSegment(parts.remainder, *ones, parts.weight, 1, parts.ties)], settings, 1.0)
    assert_same_bits(parts.join(), master)


def test_any_weight_under_any_old_remainder_is_kept(ops, device):
    old = floats([0x3F80, 0x3F81]).to(device)
    weights = torch.tensor(HIGH_HALVES, device=device).short().view(BF16)
    parts, edits = split(old.repeat(len(weights))), weights.repeat_interleave(len(old))
    parts.weight.copy_(edits)
    joined = parts.join()
    assert_same_bits(joined.bfloat16(), edits)

    zeros = torch.zeros(3, len(edits), device=device)
    segment = AdamSegment(parts.remainder, *zeros, parts.weight, 1, parts.ties)
    ops.adam([segment], replace(STANDSTILL, adopt_weight_edits=False), 1.0)
    torch.testing.assert_close(parts.join(), joined, rtol=0, atol=0, equal_nan=True)


def test_the_reference_cuts_the_ties_with_the_rest(monkeypatch):
    monkeypatch.setattr(reference, "_PIECE", 64)
    generator = torch.Generator().manual_seed(0)
    whole, parts = segment_pair(
        lambda length, dtype, _: torch.randn(length, generator=generator).to(dtype), 301, 0
    )
    reference.adam([whole, parts], STANDSTILL, 1.0)
    assert_same_state(parts, whole)
