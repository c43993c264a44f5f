"""Adam as a Triton kernel, built like those of triton_kernels.py."""
# Triton gives annotations a meaning of its own, and writes compile-time arguments in capitals.
# mypy: allow-untyped-defs, allow-incomplete-defs
# ruff: noqa: SIM300

import triton
import triton.language as tl

from zerocore.op_builder import rounding
from zerocore.op_builder.triton_kernels import (
    ALIGNED,
    MASKED,
    _address,
    _aligned_length,
    _load,
    _locate,
    _narrow,
    _store,
    _widen,
)

SCALED = tl.constexpr(rounding.BLOCK)  # The block of a scale; BLOCK is a loop's.
NAN_BITS = tl.constexpr(rounding.NAN_BITS)
BLOCK_FACTOR = tl.constexpr(rounding.BLOCK_FACTOR)
LANE_FACTOR = tl.constexpr(rounding.LANE_FACTOR)
MOMENT_FACTOR = tl.constexpr(rounding.MOMENT_FACTOR)
MASTER_FACTOR = tl.constexpr(rounding.MASTER_FACTOR)


@triton.jit
def _follow_edits(master, weight, WEIGHT: tl.constexpr):
    return tl.where(weight == _widen(_narrow(master, WEIGHT)), master, weight)


@triton.jit
def _bytes(address, start, end, COVERS: tl.constexpr, BLOCK: tl.constexpr):
    """Pointers to a block's bytes, of which each is for COVERS elements, and their mask."""
    offsets = start // COVERS + tl.arange(0, BLOCK // COVERS)
    return address.to(tl.pointer_type(tl.uint8)) + offsets, offsets * COVERS < end


@triton.jit
def _join(weight, remainders, ties, start, end, BLOCK: tl.constexpr):
    """See Note [Split master]."""
    pointers, mask = _bytes(ties, start, end, 8, BLOCK)
    tie = tl.load(pointers, mask=mask, other=0).to(tl.int32)[:, None] >> tl.arange(0, 8)[None, :]
    remainder = _load(remainders, start, end, tl.int16, BLOCK)
    remainder += tl.where(remainder == -0x8000, (tl.reshape(tie, [BLOCK]) & 1) << 16, 0)
    return (weight.to(tl.int32, bitcast=True) + remainder).to(tl.float32, bitcast=True)


@triton.jit
def _store_remainder(master, remainders, ties, start, end, BLOCK: tl.constexpr):
    bits = master.to(tl.int32, bitcast=True)
    _store(remainders, bits, start, end, tl.int16, BLOCK)
    tie = tl.reshape(((bits & 0x1FFFF) == 0x8000).to(tl.int32), [BLOCK // 8, 8])
    pointers, mask = _bytes(ties, start, end, 8, BLOCK)
    tl.store(pointers, tl.sum(tie << tl.arange(0, 8)[None, :], 1).to(tl.uint8), mask=mask)


@triton.jit
def _noise(seed, start, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    """See Note [Stochastic rounding]."""
    index = (start + tl.arange(0, BLOCK)).to(tl.uint32)
    hashes = index // SCALED * BLOCK_FACTOR + seed
    return (hashes ^ hashes >> 16) * FACTOR + index % SCALED * LANE_FACTOR


@triton.jit
def _rounded_magnitude(x, noise, DROPPED: tl.constexpr):
    bits = tl.minimum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, NAN_BITS)
    return (bits + (noise >> (32 - DROPPED)).to(tl.int32)) >> DROPPED


@triton.jit
def _load_state(address, scales, start, end, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """A master or a moment in fp32; see Note [8-bit moments]."""
    x = _load(address, start, end, DTYPE, BLOCK)
    if DTYPE.is_int():
        MANTISSA: tl.constexpr = 3 if DTYPE == tl.int8 else 4
        pointers, mask = _bytes(scales, start, end, SCALED, BLOCK)
        lowest = tl.load(pointers, mask=mask, other=0).to(tl.int32)[:, None] << 23
        size = x & ((16 << MANTISSA) - 1)
        scaled = tl.reshape(size << (23 - MANTISSA), [BLOCK // SCALED, SCALED]) + lowest
        bits = tl.where(size == 0, 0, tl.reshape(scaled, [BLOCK]) | (x >> 31 << 31))
        state = bits.to(tl.float32, bitcast=True)
    else:
        state = x
    return state


@triton.jit
def _store_state(address, scales, x, noise, start, end, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    sign = x.to(tl.int32, bitcast=True) >> 31
    if DTYPE == tl.float32:
        _store(address, x, start, end, DTYPE, BLOCK)
    elif DTYPE == tl.bfloat16:
        _store(address, _rounded_magnitude(x, noise, 16) | sign << 15, start, end, tl.int16, BLOCK)
    else:
        MANTISSA: tl.constexpr = 3 if DTYPE == tl.int8 else 4
        size = _rounded_magnitude(x, noise, 23 - MANTISSA)
        blocks = tl.reshape(size, [BLOCK // SCALED, SCALED])
        lowest = tl.maximum((tl.max(blocks, 1) >> MANTISSA) - 15, 0)
        code = tl.reshape(blocks - (lowest[:, None] << MANTISSA), [BLOCK])
        if DTYPE == tl.int8:
            code = tl.maximum(code, 0) | sign << 7
        else:
            code = tl.maximum(code, tl.minimum(size, 1))
        _store(address, code, start, end, DTYPE, BLOCK)
        pointers, mask = _bytes(scales, start, end, SCALED, BLOCK)
        tl.store(pointers, lowest.to(tl.uint8), mask=mask)


@triton.jit
def _adam_range(
    addresses,
    numbers,
    start,
    end,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    WEIGHT: tl.constexpr,
    MOMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    SQUARES: tl.constexpr = tl.uint8 if MOMENT == tl.int8 else MOMENT
    masters, grads, exp_avgs, exp_avg_sqs, weights, ties, scales, sq_scales = addresses
    seed, step_size, correction, constants = numbers
    grad_multiplier, one_minus_beta1, beta2, one_minus_beta2, eps, l2, decay, adopt = constants
    while start < end:
        grad = _load(grads, start, end, GRAD, BLOCK)
        exp_avg = _load_state(exp_avgs, scales, start, end, MOMENT, BLOCK)
        exp_avg_sq = _load_state(exp_avg_sqs, sq_scales, start, end, SQUARES, BLOCK)
        if MASTER == tl.int16:
            weight = _load(weights, start, end, WEIGHT, BLOCK)
            master = _join(weight, masters, ties, start, end, BLOCK)
            master = _follow_edits(master, weight, WEIGHT)
        else:
            master = _load(masters, start, end, MASTER, BLOCK)
            if WEIGHT != tl.float32 and adopt != 0:
                master = _follow_edits(master, _load(weights, start, end, WEIGHT, BLOCK), WEIGHT)

        grad *= grad_multiplier
        grad = tl.where(l2 != 0, grad + l2 * master, grad)
        exp_avg += one_minus_beta1 * (grad - exp_avg)
        exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * grad * grad
        denominator = tl.sqrt_rn(exp_avg_sq) * correction + eps
        master = master * decay - tl.div_rn(step_size * exp_avg, denominator)

        if MASTER == tl.int16:
            _store_remainder(master, masters, ties, start, end, BLOCK)
        else:
            noise = _noise(seed, start, MASTER_FACTOR, BLOCK)
            _store_state(masters, None, master, noise, start, end, MASTER, BLOCK)
        noise = _noise(seed, start, MOMENT_FACTOR, BLOCK)
        _store_state(exp_avgs, scales, exp_avg, noise, start, end, MOMENT, BLOCK)
        _store_state(exp_avg_sqs, sq_scales, exp_avg_sq, noise, start, end, SQUARES, BLOCK)
        if WEIGHT != tl.float32:
            _store(weights, master, start, end, WEIGHT, BLOCK)
        start += BLOCK


@triton.jit(do_not_specialize=["count"])
def adam(
    table,
    count,
    grad_multiplier,
    one_minus_beta1,
    beta2,
    one_minus_beta2,
    eps,
    l2,
    decay,
    adopt,
    GRAD: tl.constexpr,
    MASTER: tl.constexpr,
    WEIGHT: tl.constexpr,
    MOMENT: tl.constexpr,
):
    """The dtypes are those of a tables.AdamVariant. A WEIGHT of float32 stands for none."""
    row, begin, length = _locate(table, count, 13)
    masters = _address(row + 2, begin, MASTER)
    grads = _address(row + 3, begin, GRAD)
    exp_avgs = _address(row + 4, begin, MOMENT)
    exp_avg_sqs = _address(row + 5, begin, MOMENT)
    weights = _address(row + 6, begin, WEIGHT)
    ties = tl.load(row + 7) + begin // 8
    scales = tl.load(row + 8) + begin // SCALED
    sq_scales = tl.load(row + 9) + begin // SCALED
    seed = tl.load(row + 10).to(tl.uint32) + (begin // SCALED).to(tl.uint32) * BLOCK_FACTOR
    step_size = tl.load(row + 11).to(tl.float64, bitcast=True).to(tl.float32)
    correction = tl.load(row + 12).to(tl.float64, bitcast=True).to(tl.float32)

    addresses = (masters, grads, exp_avgs, exp_avg_sqs, weights, ties, scales, sq_scales)
    constants = (grad_multiplier, one_minus_beta1, beta2, one_minus_beta2, eps, l2, decay, adopt)
    numbers = (seed, step_size, correction, constants)
    aligned = _aligned_length(masters | grads | exp_avgs | exp_avg_sqs | weights, length)
    _adam_range(addresses, numbers, aligned * 0, aligned, GRAD, MASTER, WEIGHT, MOMENT, ALIGNED)
    _adam_range(addresses, numbers, aligned, length, GRAD, MASTER, WEIGHT, MOMENT, MASKED)
