"""Adam on 8-bit and bf16 state. test_triton.py reruns this file on Triton's kernel."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.gpu_check.ops import assert_rounded_alike, decoded, random_segment
from zerocore.errors import UsageError
from zerocore.op_builder import AdamSettings, Quantized, reference, triton_kernels
from zerocore.op_builder.tables import AdamVariant, adam_tables, zero_segment
from zerocore.op_builder.triton_ops import TritonOps

FP32, BF16, FP16, INT8 = torch.float32, torch.bfloat16, torch.float16, torch.int8
ADAMW = AdamSettings(lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1, decoupled=True)
EIGHT_BIT = AdamVariant(FP32, FP32, None, INT8)
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
VARIANTS = [
    EIGHT_BIT,
    AdamVariant(BF16, torch.int16, BF16, INT8),
    AdamVariant(FP16, FP32, FP16, INT8),
    AdamVariant(BF16, BF16, None, INT8),
    AdamVariant(FP32, torch.int16, BF16, BF16),
    AdamVariant(BF16, BF16, None, BF16),
    AdamVariant(FP32, BF16, None, FP32),
]


def quantized(values, dtype):
    stored = Quantized(values.to(dtype), torch.empty(-(-len(values) // 16), dtype=torch.uint8))
    stored.write(values)
    return stored


@pytest.mark.parametrize(("dtype", "mantissa"), [(INT8, 3), (torch.uint8, 4)])
def test_the_format_rounds_to_its_mantissa_and_decoded_values_encode_to_themselves(dtype, mantissa):
    torch.manual_seed(0)
    # Each block spans 14 powers of two, anywhere in fp32's range.
    powers = torch.randint(-120, 110, (500, 1)) + 14 * torch.rand(500, 16)
    values = powers.exp2().view(-1)[:-5]
    values[::7] = 0
    values[::2] *= -1 if dtype is INT8 else 1
    stored = quantized(values, dtype)
    assert_close(stored.decode(), values, rtol=2 ** -(mantissa + 1), atol=0)
    assert_close(quantized(stored.decode(), dtype).decode(), stored.decode(), **EXACT)


def test_values_too_small_for_their_block_never_enlarge_an_update():
    values = torch.tensor([1.0, 1e-9, 0.0])
    assert quantized(values, INT8).decode().tolist() == [1, 0, 0]
    assert quantized(values, torch.uint8).decode().tolist() == [1, 2**-15 * 17 / 16, 0]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_step_is_torchs_on_the_decoded_state_then_rounded(ops, device, variant):
    segment = random_segment(variant, 1100, device, offset=3)._replace(step=3)
    master, exp_avg, exp_avg_sq = (each.clone() for each in decoded(segment))
    master.grad = segment.grad.float() * 0.5
    optimizer = torch.optim.Adam([master], 0.01, weight_decay=0.1)
    state = {"step": torch.tensor(2.0), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    optimizer.state[master] = state
    optimizer.step()

    ops.adam([segment], replace(ADAMW, decoupled=False), 0.5)
    spacings = {INT8: (2**-3, 2**-4), BF16: (2**-7, 2**-7), FP32: (1e-5, 1e-5)}[variant.moments]
    spacings = (2**-7 if variant.master is BF16 else 1e-5, *spacings)
    expected = master, exp_avg, exp_avg_sq
    for actual, wanted, rtol in zip(decoded(segment), expected, spacings, strict=True):
        assert_close(actual, wanted, rtol=rtol, atol=2e-4 if variant.moments is INT8 else 1e-6)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_kernels_round_as_the_reference_does(ops, device, variant):
    def stepped(adam):
        shapes = [(0, 0), (5, 1), (1024 + 147, 0)]
        segments = [random_segment(variant, length, device, offset) for length, offset in shapes]
        segments[-1].grad[[3, 40]] = torch.tensor([math.inf, math.nan], device=device).to(
            variant[0]
        )
        segments[-1].grad[64:72] *= 1e4
        adam([each._replace(step=7, start=2**33 + 48) for each in segments], ADAMW, 0.3)
        return segments

    assert_rounded_alike(stepped(ops.adam), stepped(reference.adam))


def test_any_cut_on_blocks_gives_the_same_bits(ops, device, monkeypatch):
    length = 51 + (triton_kernels.CHUNK.value if isinstance(ops, TritonOps) else 2**16)
    monkeypatch.setattr(reference, "_PIECE", 2**15)
    whole, cut = (random_segment(VARIANTS[3], length, device) for _ in range(2))
    ops.adam([whole], ADAMW, 1.0)
    ops.adam([cut.cut(0, 48), cut.cut(48, 1008), cut.cut(1008, length)], ADAMW, 1.0)
    assert_close(decoded(cut), decoded(whole), **EXACT)


@pytest.mark.parametrize("moments", [INT8, BF16], ids=str)
def test_changes_far_below_a_spacing_add_up(ops, device, moments):
    """Rounding to the nearest would leave all three as they are."""
    is_interpreted = isinstance(ops, TritonOps) and device.type == "cpu"
    steps, length = 12 if is_interpreted else 200, 4096
    segment = zero_segment(AdamVariant(FP32, BF16, None, moments), length, device)
    segment.grad.fill_(1)
    still = AdamSettings(0, 0, 0, eps=0, weight_decay=0, decoupled=True, bias_correction=False)
    ops.adam([segment], still, 1.0)  # Both moments become 1.
    segment.master.fill_(1)
    settings = replace(still, lr=5e-4, beta1=0.999, beta2=0.999)
    for step in range(2, steps + 2):
        ops.adam([segment._replace(step=step)], settings, 0.0)
    moved = sum(5e-4 * 0.999 ** (step / 2) for step in range(1, steps + 1))
    expected = [moved, 1 - 0.999**steps, 1 - 0.999**steps]
    assert [1 - each.mean().item() for each in decoded(segment)] == pytest.approx(
        expected, rel=0.06
    )


def test_short_scales_are_refused():
    segment = zero_segment(EIGHT_BIT, 33, host := torch.device("cpu"))
    short = segment._replace(scales=(segment.scales[0], segment.scales[1][:2]))
    with pytest.raises(UsageError, match="one length"):
        adam_tables([short], ADAMW, host, chunk=64)
