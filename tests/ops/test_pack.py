"""Every implementation of `pack`. test_triton.py reruns this file on Triton's."""

import itertools
import math
import os
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zerocore.errors import UsageError
from zerocore.op_builder import reference, tables

DTYPES = FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
CHUNK = 16_384  # Triton's.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LONG = 1100 if IS_INTERPRETED else 66_001  # Over a chunk of the host's.

each_variant = pytest.mark.parametrize(("target", "source"), tables.PACK_VARIANTS, ids=str)
only_interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="about the Triton kernel")


def assert_same_bits(actual, expected):
    """Signed zeros count. Which NaN it is does not."""
    assert torch.equal(actual.isnan(), expected.isnan())
    bits = (each.masked_fill(each.isnan(), 0).view(torch.uint8) for each in (actual, expected))
    assert torch.equal(*bits)


def check_pack(ops, flat, offsets, sources, multiplier):
    """Compares with the reference and with one rounding from fp32, and returns the probe."""
    plain, rounded_once = flat.clone(), flat.clone()
    for offset, values in zip(offsets, sources, strict=True):
        rounded_once[offset : offset + len(values)] = values.float() * multiplier
    expected = reference.pack(plain, offsets, sources, multiplier)
    probe = ops.pack(flat, offsets, sources, multiplier)
    assert_same_bits(flat, plain)
    assert_same_bits(flat, rounded_once)
    assert math.isfinite(probe) == math.isfinite(expected)
    return probe


@pytest.mark.parametrize(("target", "source"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_sources_land_scaled_at_their_offsets(ops, random, target, source):
    sources = [random(length, source, offset=1) for length in (5, 0, LONG, 12)]
    sources[3] = sources[3].view(3, 4)
    offsets = [1, 16, 16, LONG + 29]
    flat = random(LONG + 49, target)
    expected = flat.clone()
    for offset, values in zip(offsets, sources, strict=True):
        expected[offset : offset + values.numel()] = values.flatten().double() * 4
    assert math.isfinite(ops.pack(flat, offsets, sources, 4.0))
    torch.testing.assert_close(flat, expected)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e38])
def test_the_result_tells_whether_all_were_finite(ops, random, value):
    sources = [random(LONG), random(3)]
    sources[0][-1] = value
    probe = ops.pack(random(LONG + 3), [0, LONG], sources, 0.5)
    assert math.isfinite(probe) == math.isfinite(value)


@each_variant
def test_same_bits_as_the_reference_aligned_and_not(ops, random, target, source):
    # Both aligned, only the source, only the target, and neither.
    sources = [random(1031, source, offset) for offset in (0, 0, 1, 3)]
    check_pack(ops, random(4200, target), [0, 1041, 2080, 3123], sources, 1 / 3)


@each_variant
@pytest.mark.parametrize("multiplier", [1.5, 0.3])
def test_rounding_over_the_whole_range(ops, device, target, source, multiplier):
    """Random bits have subnormals and overflows, and times 1.5 they have ties."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, (2100 * source.itemsize,), generator=generator, dtype=torch.uint8)
    values = bits.view(source).to(device)
    values[:2] = torch.tensor([0.0, -0.0])
    check_pack(ops, torch.ones_like(values, dtype=target), [0], [values], multiplier)


@pytest.mark.parametrize("offset", [0, 1])
def test_lengths_around_a_chunk(ops, random, offset):
    sources = [random(length, BF16) for length in (CHUNK - 1, 0, CHUNK, 1, CHUNK + 1)]
    offsets = [offset + place * (CHUNK + 8) for place in range(5)]
    check_pack(ops, random(6 * CHUNK), offsets, sources, 0.3)


@pytest.mark.parametrize("source", tables.DTYPES, ids=str)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("place", [5, -1])
def test_inf_and_nan_show_from_either_loop(ops, random, source, value, place):
    sources = [random(2055, source), random(3, source)]
    sources[0][place] = value
    assert not math.isfinite(check_pack(ops, random(2058, FP16), [0, 2055], sources, 0.0))


@each_variant
def test_an_overflow_shows_in_the_bucket_and_not_in_the_probe(ops, random, target, source):
    values, flat = random(1031, source), random(1031, target)
    values[[5, -1]] = -torch.finfo(source).max
    assert math.isfinite(check_pack(ops, flat, [0], [values], 1e35))
    assert flat[[5, -1]].tolist() == [-math.inf] * 2


def test_strided_mixed_and_empty_sources(ops, random):
    check_pack(ops, random(20), [0, 10], [random(5), random(10)[::2]], 0.3)
    check_pack(ops, random(20), [0, 10], [random(5), random(5, BF16)], 0.3)
    check_pack(ops, random(20), [3], [random(0)], 0.3)
    check_pack(ops, random(20), [], [], 0.3)


def test_no_source_is_kept_alive(ops, random):
    source = random(9).clone()
    alive = weakref.ref(source.untyped_storage())
    probe = ops.pack(random(9), [0], [source], 0.5)
    del source
    assert alive() is None and math.isfinite(probe)


@only_interpreted
def test_what_the_kernel_would_write_astray_is_refused(ops, random):
    with pytest.raises(UsageError, match="do not fit"):
        ops.pack(random(9), [1], [random(9)], 1.0)
    elsewhere = torch.empty(9, device="meta")
    with pytest.raises(UsageError, match="on meta"):
        ops.pack(elsewhere, [0], [elsewhere], 1.0)


@only_interpreted
def test_torch_neither_passes_over_the_data_nor_reads_the_probe(ops, random, monkeypatch):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            names.add(function.overloadpacket.__name__)
            return function(*arguments, **keywords or {})

    names, launches = set(), []
    kernel = "zerocore.op_builder.triton_kernels.pack.run"
    monkeypatch.setattr(kernel, lambda *_, grid, **__: launches.append(grid))
    flat, sources = random(20), [random(5), random(9)]
    with Calls():
        ops.pack(flat, [0, 8], sources, 0.5)
    assert launches == [(2,)]
    assert names - {"lift_fresh", "view", "detach"} == {"zeros"}


@only_interpreted
def test_places_beyond_32_bits(ops, random, tmp_path, monkeypatch):
    """The tensors are sparse files, and only the chunks from element 2^31 on are run."""
    far, tail = 2**31, CHUNK + 1031
    flat, long = (
        torch.from_file(str(tmp_path / name), shared=True, size=far + tail + extra, dtype=BF16)
        for name, extra in [("flat", 16), ("long", 0)]
    )
    for path in tmp_path.iterdir():
        path.unlink()
    long[far:], short = random(tail, BF16), random(5, BF16)
    long[-1] = math.inf
    table = tables.pack_table(flat, [0, far + tail], [long, short], CHUNK)
    table.rows[:, 1] -= far // CHUNK
    last_chunks = table._replace(chunks=table.chunks - far // CHUNK)
    monkeypatch.setattr(tables, "pack_table", lambda *_: last_chunks)

    assert ops.pack(flat, [0, far + tail], [long, short], 0.5) == math.inf
    expected = torch.cat([long[far - 8 :], short, short.new_zeros(11)]) * 0.5
    assert_same_bits(flat[far - 8 :], expected)
