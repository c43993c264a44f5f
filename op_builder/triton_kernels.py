"""The ops as Triton kernels. reference.py defines what they compute, tables.py their input.

A program handles one chunk of one segment. Where all its addresses are 16-byte aligned it takes
whole blocks without a mask, which compiles to 128-bit loads and stores; a masked loop takes the
rest. Sizes, addresses and step counts arrive in the table, so only dtypes cause a compile.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads annotations as types to compile for, and helpers here take several.

import triton
import triton.language as tl

WARPS = 4
BLOCK = tl.constexpr(8 * 32 * WARPS)  # Eight 16-bit elements fill a thread's 128-bit load.
CHUNK = tl.constexpr(16 * BLOCK.value)


@triton.jit
def _locate(table, count, WIDTH: tl.constexpr):
    """This program's row, and the first element and length of its chunk."""
    chunk = tl.program_id(0)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(table + middle * WIDTH + 1) <= chunk
        low = tl.where(is_before, middle, low)
        high = tl.where(is_before, high, middle)
    row = table + low * WIDTH
    begin = (chunk - tl.load(row + 1)) * CHUNK
    return row, begin, tl.minimum(tl.load(row) - begin, CHUNK).to(tl.int32)


@triton.jit
def _address(cell, begin, DTYPE: tl.constexpr):
    return tl.load(cell) + begin * (DTYPE.primitive_bitwidth // 8)


@triton.jit
def _aligned_length(addresses, length):
    """How much of the chunk the unmasked loop takes, given the bitwise or of its addresses."""
    return tl.where(addresses % 16 == 0, length // BLOCK * BLOCK, 0)


@triton.jit
def _pointers(address, start, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    if ALIGNED:
        address = address // 16 * 16  # Changes nothing, but proves the alignment to the compiler.
    return address.to(tl.pointer_type(DTYPE)) + start + tl.arange(0, BLOCK)


@triton.jit
def _narrow(x, DTYPE: tl.constexpr):
    if DTYPE == tl.bfloat16:  # noqa: SIM300
        # To nearest even, by hand: Triton's interpreter truncates, and must agree with the GPU.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        narrowed = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(DTYPE)
    return narrowed


@triton.jit
def _load(address, start, length, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointers = _pointers(address, start, DTYPE, ALIGNED)
    if ALIGNED:
        x = tl.load(pointers)
    else:
        x = tl.load(pointers, mask=start + tl.arange(0, BLOCK) < length, other=0.0)
    return x.to(tl.float32)


@triton.jit
def _store(address, x, start, length, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointers = _pointers(address, start, DTYPE, ALIGNED)
    if ALIGNED:
        tl.store(pointers, _narrow(x, DTYPE))
    else:
        tl.store(pointers, _narrow(x, DTYPE), mask=start + tl.arange(0, BLOCK) < length)


@triton.jit
def _sum_squares_range(data, start, end, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    squares = tl.zeros([BLOCK], tl.float64)
    while start < end:
        x = _load(data, start, end, DTYPE, ALIGNED).to(tl.float64)
        squares += x * x
        start += BLOCK
    return tl.sum(squares)


@triton.jit(do_not_specialize=["count"])
def sum_squares(table, count, sums, DTYPE: tl.constexpr):
    """Leaves each chunk's sum in `sums`. Atomic adds would give other bits on every run."""
    row, begin, length = _locate(table, count, 3)
    data = _address(row + 2, begin, DTYPE)
    aligned = _aligned_length(data, length)
    total = _sum_squares_range(data, aligned * 0, aligned, DTYPE, True)
    if aligned < length:
        total += _sum_squares_range(data, aligned, length, DTYPE, False)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def _scale_range(data, multiplier, start, end, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    while start < end:
        x = _load(data, start, end, DTYPE, ALIGNED)
        _store(data, x * multiplier, start, end, DTYPE, ALIGNED)
        start += BLOCK


@triton.jit(do_not_specialize=["count"])
def scale(table, count, multiplier, DTYPE: tl.constexpr):
    row, begin, length = _locate(table, count, 3)
    data = _address(row + 2, begin, DTYPE)
    aligned = _aligned_length(data, length)
    _scale_range(data, multiplier, aligned * 0, aligned, DTYPE, True)
    _scale_range(data, multiplier, aligned, length, DTYPE, False)


@triton.jit
def _adam_range(
    addresses, numbers, start, end, GRAD: tl.constexpr, WEIGHT: tl.constexpr, ALIGNED: tl.constexpr
):
    masters, grads, exp_avgs, exp_avg_sqs, weights = addresses
    step_size, correction, constants = numbers
    grad_multiplier, one_minus_beta1, beta2, one_minus_beta2, eps, l2, decay, adopt = constants
    while start < end:
        master = _load(masters, start, end, tl.float32, ALIGNED)
        grad = _load(grads, start, end, GRAD, ALIGNED)
        exp_avg = _load(exp_avgs, start, end, tl.float32, ALIGNED)
        exp_avg_sq = _load(exp_avg_sqs, start, end, tl.float32, ALIGNED)
        if WEIGHT != tl.float32:  # noqa: SIM102, SIM300
            if adopt != 0:
                weight = _load(weights, start, end, WEIGHT, ALIGNED)
                master = tl.where(weight == _narrow(master, WEIGHT).to(tl.float32), master, weight)

        grad *= grad_multiplier
        grad = tl.where(l2 != 0, grad + l2 * master, grad)
        exp_avg += one_minus_beta1 * (grad - exp_avg)
        exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * grad * grad
        denominator = tl.sqrt_rn(exp_avg_sq) * correction + eps
        master = master * decay - tl.div_rn(step_size * exp_avg, denominator)

        _store(masters, master, start, end, tl.float32, ALIGNED)
        _store(exp_avgs, exp_avg, start, end, tl.float32, ALIGNED)
        _store(exp_avg_sqs, exp_avg_sq, start, end, tl.float32, ALIGNED)
        if WEIGHT != tl.float32:  # noqa: SIM300
            _store(weights, master, start, end, WEIGHT, ALIGNED)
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
    WEIGHT: tl.constexpr,
):
    """A WEIGHT of float32 stands for no 16-bit copy."""
    row, begin, length = _locate(table, count, 9)
    masters = _address(row + 2, begin, tl.float32)
    grads = _address(row + 3, begin, GRAD)
    exp_avgs = _address(row + 4, begin, tl.float32)
    exp_avg_sqs = _address(row + 5, begin, tl.float32)
    weights = _address(row + 6, begin, WEIGHT)
    step_size = tl.load(row + 7).to(tl.float64, bitcast=True).to(tl.float32)
    correction = tl.load(row + 8).to(tl.float64, bitcast=True).to(tl.float32)

    addresses = (masters, grads, exp_avgs, exp_avg_sqs, weights)
    constants = (grad_multiplier, one_minus_beta1, beta2, one_minus_beta2, eps, l2, decay, adopt)
    numbers = (step_size, correction, constants)
    aligned = _aligned_length(masters | grads | exp_avgs | exp_avg_sqs | weights, length)
    _adam_range(addresses, numbers, aligned * 0, aligned, GRAD, WEIGHT, True)
    _adam_range(addresses, numbers, aligned, length, GRAD, WEIGHT, False)
