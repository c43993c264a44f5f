"""Each implementation of the column ops, against masks over whole matrices."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from zerocore.accelerator import get_accelerator
from zerocore.errors import UsageError
from zerocore.op_builder import host_library, ops_for
from zerocore.op_builder.columns import ColumnMap, Columns, ColumnSegment, Packed, Strip
from zerocore.op_builder.host_ops import HostOps

HOST = torch.device("cpu")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Rows and columns. The last spans several chunks, and several blocks of columns.
SHAPES = [(7, 1), (1, 40), (9, 13), (70, 3), (5, 33), (20, 1100) if IS_INTERPRETED else (170, 1100)]


@pytest.fixture(params=["triton"] if IS_INTERPRETED else ["torch", "baseline", "host", "device"])
def implementation(request):
    if request.param == "triton":
        from zerocore.op_builder.triton_ops import TritonOps

        return TritonOps(HOST).columns, HOST
    if request.param == "baseline":
        target = replace(get_accelerator().build_target(HOST), vector_instructions="baseline")
        return HostOps(host_library.load(target)[0]).columns, HOST
    device = get_accelerator().device() if request.param == "device" else HOST
    return Columns() if request.param == "torch" else ops_for(device).columns, device


def random_strips(seed):
    """Ranges of the matrices with gaps between them, and which elements of the buffer they take."""
    chance, strips, taken = random.Random(seed), [], []
    for rows, width in SHAPES:
        share = chance.choice([0, 0.1, 0.5, 1]) if width < 1000 else 0.9
        mask = torch.tensor([chance.random() < share for _ in range(width)])
        start = chance.randrange(min(2 * width, rows * width))
        stop = max(start, rows * width - chance.randrange(2 * width))
        taken.append(torch.zeros(3, dtype=torch.bool))
        strips.append(Strip(sum(map(len, taken)), range(start, stop), mask))
        taken.append(mask.repeat(rows)[start:stop])
    return strips, torch.cat(taken)


@pytest.mark.parametrize("seed", range(4 if IS_INTERPRETED else 8))
def test_gather_scatter_and_sum_squares(implementation, seed):
    (ops, device), (strips, taken) = implementation, random_strips(seed)
    generator, columns = torch.Generator().manual_seed(seed), ColumnMap(strips, len(taken))
    flat = torch.randn(len(taken), generator=generator).to(device, DTYPES[seed % 4])
    guarded = flat.new_full([columns.length + 2], 7)
    ops.gather(guarded[1:-1], flat, columns)
    assert torch.equal(guarded[1:-1], flat[taken]) and guarded[0] == guarded[-1] == 7

    expected = torch.where(taken.to(device), -flat, flat)
    ops.scatter(-guarded[1:-1], flat, columns)
    assert torch.equal(flat, expected)

    flat *= 1e25 if flat.dtype != torch.float16 else 1  # Squares beyond fp32's range.
    segments = [
        ColumnSegment(flat[at : at + len(elements)], elements.start, mask.to(device).double())
        for at, elements, mask in strips
    ]
    ops.sum_squares(segments)
    for (values, start, sums), (_, _, mask) in zip(segments, strips, strict=True):
        column = torch.arange(start, start + len(values)) % len(mask)
        expected = mask.double().index_add(0, column, values.cpu().double().square())
        torch.testing.assert_close(sums.cpu(), expected, rtol=1e-12, atol=0)


@pytest.mark.skipif(IS_INTERPRETED, reason="Triton has no such kernel")
@pytest.mark.parametrize("seed", range(8))
def test_repack_and_add_scaled(implementation, seed):
    (ops, device), (strips, taken) = implementation, random_strips(seed)
    generator = torch.Generator().manual_seed(seed)
    flat = torch.randn(len(taken), generator=generator).to(device)

    def both_sides(masks):
        for side in (masks, [~mask for mask in masks]):
            own = [each._replace(mask=mask) for each, mask in zip(strips, side, strict=True)]
            columns = ColumnMap(own, len(flat))
            ops.gather(values := flat.new_empty(columns.length), flat, columns)
            yield Packed(values, columns)

    masks = [torch.rand(len(each.mask), generator=generator) < 0.7 for each in strips]
    expected = list(both_sides(masks))
    guarded = [flat.new_full([each.columns.length + 2], 7) for each in expected]
    targets = [Packed(g[1:-1], each.columns) for g, each in zip(guarded, expected, strict=True)]
    ops.repack(targets, list(both_sides([each.mask for each in strips])))
    for actual, (values, _) in zip(guarded, expected, strict=True):
        assert torch.equal(actual[1:-1], values) and actual[0] == actual[-1] == 7

    parts, overwrite = [each.to(DTYPES[seed % 4]) for each in (flat.flip(0), flat * 3)], seed < 4
    together, apart = flat.clone(), flat.clone()
    ops.add_scaled(together, parts, [0.3, 0.7], overwrite)
    ops.add_scaled(apart, parts[:1], [0.3], overwrite)
    ops.add_scaled(apart, parts[1:], [0.7], False)
    assert torch.equal(together, apart)
    exact = flat * (not overwrite) + 0.3 * parts[0].double() + 0.7 * parts[1].double()
    torch.testing.assert_close(together, exact.float())


def test_a_buffer_of_the_wrong_length_never_reaches_a_kernel():
    columns = ColumnMap([Strip(0, range(6), torch.tensor([True, False]))], 6)
    with pytest.raises(UsageError, match="3 and 2 elements"):
        ops_for(HOST).columns.gather(torch.empty(2), torch.empty(6), columns)


@pytest.mark.skipif(IS_INTERPRETED, reason="this is the run that it starts")
def test_triton_kernels_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "5 passed" in run.stdout, run.stdout
