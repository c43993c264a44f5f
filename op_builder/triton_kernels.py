"""The ops as Triton kernels, but Adam. reference.py defines what they compute.

A program handles one chunk of one segment. Where all its addresses are 16-byte aligned it takes
whole blocks without a mask, which compiles to 128-bit loads and stores; a masked loop takes the
rest. Sizes, addresses and steps arrive in a table from tables.py, so only dtypes cause a compile.
"""
# Triton gives annotations a meaning of its own, and writes compile-time arguments in capitals.
# mypy: allow-untyped-defs, allow-incomplete-defs
# ruff: noqa: SIM300

import triton
import triton.language as tl

# Without fused multiply-add, like the host kernels.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
# Elements per turn of the two loops. The first gives a thread eight, which in 16 bits make one
# 128-bit load. The second needs registers for each element's address and mask, so it takes fewer.
ALIGNED = tl.constexpr(1024)
MASKED = tl.constexpr(512)
CHUNK = tl.constexpr(16 * ALIGNED.value)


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
    return tl.where(addresses % 16 == 0, length // ALIGNED * ALIGNED, 0)


@triton.jit
def _pointers(address, start, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    first = address.to(tl.pointer_type(DTYPE)) + start
    if BLOCK == ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


# Triton's interpreter truncates to bf16 and misreads its subnormals. Converting with integer
# arithmetic gives torch's bits both there and on a GPU.


@triton.jit
def _widen(x):
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype.is_int():
        wide = x.to(tl.int32)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def _narrow(x, DTYPE: tl.constexpr):
    if DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrow = tl.where(x == x, nearest_even, 0x7FC0).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        narrow = x.to(DTYPE)
    return narrow


@triton.jit
def _load(address, start, end, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    pointers = _pointers(address, start, DTYPE, BLOCK)
    if BLOCK == ALIGNED:
        x = tl.load(pointers)
    else:
        x = tl.load(pointers, mask=start + tl.arange(0, BLOCK) < end, other=0.0)
    return _widen(x)


@triton.jit
def _store(address, x, start, end, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    pointers = _pointers(address, start, DTYPE, BLOCK)
    if BLOCK == ALIGNED:
        tl.store(pointers, _narrow(x, DTYPE))
    else:
        tl.store(pointers, _narrow(x, DTYPE), mask=start + tl.arange(0, BLOCK) < end)


@triton.jit
def _sum_squares_range(data, start, end, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    squares = tl.zeros([BLOCK], tl.float64)
    while start < end:
        x = _load(data, start, end, DTYPE, BLOCK).to(tl.float64)
        squares = tl.fma(x, x, squares)  # Same bits, and many GPUs have few float64 units.
        start += BLOCK
    return tl.sum(squares)


@triton.jit(do_not_specialize=["count"])
def sum_squares(table, count, sums, DTYPE: tl.constexpr):
    """Leaves each chunk's sum in `sums`. Atomic adds would give other bits on every run."""
    row, begin, length = _locate(table, count, 3)
    data = _address(row + 2, begin, DTYPE)
    aligned = _aligned_length(data, length)
    total = _sum_squares_range(data, aligned * 0, aligned, DTYPE, ALIGNED)
    if aligned < length:
        total += _sum_squares_range(data, aligned, length, DTYPE, MASKED)
    tl.store(sums + tl.program_id(0), total)


@triton.jit
def _scale_range(data, multiplier, start, end, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    while start < end:
        x = _load(data, start, end, DTYPE, BLOCK)
        _store(data, x * multiplier, start, end, DTYPE, BLOCK)
        start += BLOCK


@triton.jit(do_not_specialize=["count"])
def scale(table, count, multiplier, DTYPE: tl.constexpr):
    row, begin, length = _locate(table, count, 3)
    data = _address(row + 2, begin, DTYPE)
    aligned = _aligned_length(data, length)
    _scale_range(data, multiplier, aligned * 0, aligned, DTYPE, ALIGNED)
    _scale_range(data, multiplier, aligned, length, DTYPE, MASKED)


@triton.jit
def _pack_range(
    addresses,
    multiplier,
    start,
    end,
    TARGET: tl.constexpr,
    SOURCE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    targets, sources = addresses
    largest = tl.zeros([BLOCK], tl.int32)
    while start < end:
        x = _load(sources, start, end, SOURCE, BLOCK)
        # As integers, magnitudes keep their order and NaN tops Inf. A float maximum drops NaN.
        largest = tl.maximum(largest, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        _store(targets, x * multiplier, start, end, TARGET, BLOCK)
        start += BLOCK
    return tl.max(largest)


@triton.jit(do_not_specialize=["count"])
def pack(table, count, probe, multiplier, TARGET: tl.constexpr, SOURCE: tl.constexpr):
    """Raises `probe` to the fp32 bits of the sources' largest magnitude, before scaling."""
    row, begin, length = _locate(table, count, 4)
    targets = _address(row + 2, begin, TARGET)
    sources = _address(row + 3, begin, SOURCE)
    addresses = (targets, sources)
    aligned = _aligned_length(targets | sources, length)
    largest = _pack_range(addresses, multiplier, aligned * 0, aligned, TARGET, SOURCE, ALIGNED)
    if aligned < length:
        rest = _pack_range(addresses, multiplier, aligned, length, TARGET, SOURCE, MASKED)
        largest = tl.maximum(largest, rest)
    tl.atomic_max(probe, largest, sem="relaxed")  # Unlike a sum, the same in any order.
