"""Every implementation against plain PyTorch. test_triton.py reruns this file on Triton's."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from zerocore.op_builder import AdamSegment, AdamSettings

FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
# Lengths and offsets: empty, below a vector, around a block, and over Triton's chunk.
SHAPES = [(0, 0), (1, 0), (7, 3), (1024, 0), (0, 1), (1031, 0), (1500, 1), (17_000, 0)]
OVER_A_HOST_CHUNK = (66_001, 5)
ADAMW = AdamSettings(lr=0.01, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.1, decoupled=True)

each_dtype = pytest.mark.parametrize("dtype", [FP32, BF16, FP16, FP64], ids=str)
each_short_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
each_invalid_value = pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def new_segment(random, length, offset=0, grad=FP32, weight=None, step=1):
    state = FP64 if grad == FP64 else FP32
    master, exp_avg, exp_avg_sq = (random(length, state, offset) for _ in range(3))
    copy = weight and random(length, weight, offset).copy_(master)
    return AdamSegment(master, random(length, grad, offset), exp_avg, exp_avg_sq.abs_(), copy, step)


def torch_adam(segment, settings, multiplier):
    """The master and moments that torch.optim would leave."""
    parameter = segment.master.clone().requires_grad_()
    parameter.grad = segment.grad.to(parameter.dtype) * multiplier
    kind = torch.optim.AdamW if settings.decoupled else torch.optim.Adam
    betas = (settings.beta1, settings.beta2)
    optimizer = kind([parameter], settings.lr, betas, settings.eps, settings.weight_decay)
    # After very many steps the bias correction is 1.
    steps_before = segment.step - 1 if settings.bias_correction else 1e6
    state = optimizer.state[parameter] = {
        "step": torch.tensor(float(steps_before)),
        "exp_avg": segment.exp_avg.clone(),
        "exp_avg_sq": segment.exp_avg_sq.clone(),
    }
    optimizer.step()
    return parameter.detach(), state["exp_avg"], state["exp_avg_sq"]


def assert_updated(segment, expected):
    tolerance = 4 * torch.finfo(segment.master.dtype).eps
    actual = (segment.master, segment.exp_avg, segment.exp_avg_sq)
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if segment.weight is not None:
        assert_same(segment.weight, segment.master.to(segment.weight.dtype))


def check_adam(ops, segments, settings, multiplier=0.37):
    expected = [torch_adam(segment, settings, multiplier) for segment in segments]
    grads = [segment.grad.clone() for segment in segments]
    ops.adam(segments, settings, multiplier)
    for segment, state, grad in zip(segments, expected, grads, strict=True):
        assert_updated(segment, state)
        assert_same(segment.grad, grad)


@pytest.mark.parametrize("weight", [None, BF16], ids=str)
def test_adam_may_write_the_master_over_the_gradient(ops, random, weight):
    segment = new_segment(random, 1031, 1, weight=weight)
    master, expected = segment.master.clone(), torch_adam(segment, ADAMW, 0.37)
    ops.adam([segment._replace(result=segment.grad)], ADAMW, 0.37)
    assert_same(segment.master, master)
    assert_updated(segment._replace(master=segment.grad), expected)


def test_sum_squares_of_mixed_dtypes_and_strides(ops, device, random):
    dtypes = (FP32, BF16, FP16, FP64)
    tensors = [random(length, dtype, offset) for length, offset in SHAPES for dtype in dtypes]
    tensors += [random(OVER_A_HOST_CHUNK[0]), random(99)[::2], random(12).view(3, 4).t()]
    total = ops.sum_squares(tensors)
    assert (total.dtype, total.shape, total.device) == (FP64, (), device)
    exact = math.fsum(x * x for tensor in tensors for x in tensor.flatten().tolist())
    assert total.item() == pytest.approx(exact, rel=1e-13)


def test_ops_accept_nothing_to_do(ops, random):
    assert ops.sum_squares([]).item() == ops.sum_squares([random(0)]).item() == 0
    ops.scale([], 2.0)
    ops.adam([], ADAMW, 1.0)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("value", [1e25, 1e-30])
def test_sum_squares_outside_the_range_of_fp32(ops, random, dtype, value):
    tensor = random(1100, dtype).fill_(value)
    assert ops.sum_squares([tensor]).item() / tensor[0].item() ** 2 == pytest.approx(1100)


@each_dtype
@each_invalid_value
@pytest.mark.parametrize("place", [5, -1])
def test_sum_squares_keeps_inf_and_nan(ops, random, dtype, value, place):
    tensor = random(1031, dtype)
    tensor[place] = value
    assert_same(ops.sum_squares([tensor]).item(), abs(value))


@each_dtype
def test_scale(ops, random, dtype):
    tensors = [random(length, dtype, offset) for length, offset in [*SHAPES, OVER_A_HOST_CHUNK]]
    tensors.append(random(99, dtype)[::2])
    expected = [tensor * 0.3 for tensor in tensors]
    ops.scale(tensors, 0.3)
    assert_same(tensors, expected)


@each_short_dtype
@pytest.mark.parametrize("multiplier", [1.5, 0.3])
def test_scale_rounds_every_16_bit_value_like_torch(ops, device, dtype, multiplier):
    tensor = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    expected = (tensor.float() * multiplier).to(dtype)
    ops.scale([tensor], multiplier)
    assert_same(tensor, expected)


@each_dtype
def test_adam_on_awkward_shapes(ops, random, dtype):
    weight = dtype if dtype in (BF16, FP16) else None
    shapes = [*SHAPES, OVER_A_HOST_CHUNK] if dtype == BF16 else SHAPES
    segments = [
        new_segment(random, *shape, dtype, weight, step) for step, shape in enumerate(shapes, 1)
    ]
    check_adam(ops, segments, ADAMW)


@pytest.mark.parametrize(
    "changes",
    [{}, {"decoupled": False}, {"weight_decay": 0}, {"bias_correction": False}, {"lr": 0}],
    ids=str,
)
def test_adam_settings_with_all_variants_in_one_call(ops, random, changes):
    variants = [(grad, weight) for grad in (FP32, BF16, FP16) for weight in (None, BF16, FP16)]
    variants += [(FP64, None), (FP32, FP32)]
    segments = [new_segment(random, 50, 0, *variant, step=3) for variant in variants]
    check_adam(ops, segments, replace(ADAMW, **changes))


def test_adam_with_only_one_tensor_misaligned(ops, random):
    aligned = [new_segment(random, 1024, weight=BF16) for _ in range(5)]
    shifted = [
        segment._replace(**{field: random(1024, segment[place].dtype, 1).copy_(segment[place])})
        for place, (field, segment) in enumerate(zip(AdamSegment._fields, aligned, strict=False))
    ]
    check_adam(ops, shifted, ADAMW)


@each_short_dtype
@pytest.mark.parametrize("adopt", [True, False])
def test_adam_and_weights_edited_in_place(ops, random, dtype, adopt):
    segment = new_segment(random, 1031, weight=dtype)
    start = segment.master.clone()
    segment.weight[::5] = 9.0
    if adopt:
        start[::5] = 9.0
    expected = torch_adam(segment._replace(master=start), ADAMW, 1.0)
    ops.adam([segment], replace(ADAMW, adopt_weight_edits=adopt), 1.0)
    assert_updated(segment, expected)


def test_adam_does_not_take_an_overflowed_copy_for_an_edit(ops, random):
    segment = new_segment(random, 9, weight=FP16)
    segment.weight.copy_(segment.master.fill_(1e6))
    check_adam(ops, [segment], ADAMW)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@each_invalid_value
def test_adam_keeps_inf_and_nan_where_they_are(ops, random, dtype, value):
    segment = new_segment(random, 1031, grad=dtype, weight=FP16 if dtype == FP16 else BF16)
    segment.grad[[5, -1]] = value
    check_adam(ops, [segment], ADAMW)
    assert segment.weight.isnan().nonzero().flatten().tolist() == [5, 1030]
