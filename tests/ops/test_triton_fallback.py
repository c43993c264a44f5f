"""What happens around a launch. test_triton.py runs this file in Triton's interpreter."""

import gc
import itertools
import os
import weakref

import pytest
import torch
import triton
from torch.testing import assert_close

from zerocore.accelerator import BuildTarget, get_accelerator
from zerocore.log import warn_once
from zerocore.op_builder import (
    OP_BUILDERS,
    AdamSegment,
    AdamSettings,
    builders,
    compile_ahead,
    ops_for,
    reference,
    triton_adam,
    triton_columns,
    triton_kernels,
)
from zerocore.op_builder.columns import ColumnMap, ColumnSegment, Strip
from zerocore.op_builder.host_library import BuildError
from zerocore.op_builder.tables import AdamVariant
from zerocore.op_builder.triton_ops import TritonOps

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter"
)

HOST = torch.device("cpu")
DTYPES = FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
ADAMW = AdamSettings(lr=0.1, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.1, decoupled=True)
OP_OF_KERNEL = {name: name for name in ("sum_squares", "scale", "adam", "pack")}
OP_OF_KERNEL |= dict.fromkeys(("move_columns", "column_squares"), "columns")


@pytest.fixture
def ops(monkeypatch):
    """The ops that a GPU would get, on host memory."""
    target = BuildTarget.for_gpu_architecture("sm_90")
    monkeypatch.setattr(get_accelerator(), "build_target", lambda _: target)
    monkeypatch.setenv("LOCAL_RANK", "1")
    yield ops_for(HOST)
    for cache in (ops_for, builders._kernels, warn_once):
        cache.cache_clear()


@pytest.fixture
def watch(monkeypatch):
    """Lists a kernel's launches, and makes them fail after the first few."""

    def start(name, fails_after=None):
        modules = triton_kernels, triton_adam, triton_columns
        (kernel,) = (getattr(module, name) for module in modules if hasattr(module, name))
        launches, run = [], kernel.run

        def watched(*arguments, **options):
            dtypes = tuple(
                each.name for each in arguments if isinstance(each, triton.language.dtype)
            )
            launches.append((dtypes, triton.knobs.cache.dir))
            if fails_after is not None and len(launches) > fails_after:
                raise RuntimeError("ptxas is missing")
            return run(*arguments, **options)

        monkeypatch.setattr(kernel, "run", watched)
        return launches

    return start


def use(ops, op):
    """Calls an op on three dtypes and on a tensor that no kernel takes. Returns what it wrote."""
    generator = torch.Generator().manual_seed(0)

    def random(dtype=FP32, length=12):
        return torch.rand(length, generator=generator).to(dtype)

    tensors = [*map(random, DTYPES), random(BF16, 24)[::2]]
    if op == "sum_squares":
        return ops.sum_squares(tensors)
    if op == "scale":
        ops.scale(tensors, 0.5)
        return tensors
    if op == "adam":
        segments = [AdamSegment(random(), each, random(), random(), None, 1) for each in tensors]
        ops.adam(segments, ADAMW, 0.5)
        return segments
    if op == "pack":
        flats = [random() for _ in tensors]
        pairs = zip(flats, tensors, strict=True)
        return flats, [float(ops.pack(flat, [0], [each], 0.5)) for flat, each in pairs]
    columns = ColumnMap([Strip(0, range(12), torch.tensor([True, False, True]))], 12)
    packed = [random(each.dtype, 8) for each in tensors]
    for part, flat in zip(packed, tensors, strict=True):
        ops.columns.gather(part, flat, columns)
        ops.columns.scatter(part * 2, flat, columns)
    segments = [ColumnSegment(each, 0, random(torch.float64, 3)) for each in tensors]
    ops.columns.sum_squares(segments)
    return packed, segments


@pytest.mark.parametrize(("kernel", "op"), OP_OF_KERNEL.items())
def test_the_reference_takes_over_where_a_kernel_fails(ops, watch, capsys, kernel, op):
    launches = watch(kernel, fails_after=1)
    for _ in range(2):
        assert_close(use(ops, op), use(reference.ops(HOST), op))
    assert len(launches) == 2
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"`{op}`" in warning and f"{kernel} (RuntimeError: ptxas is missing)" in warning


@pytest.mark.parametrize(("kernel", "op"), OP_OF_KERNEL.items())
def test_the_build_variable_makes_it_an_error(ops, watch, monkeypatch, kernel, op):
    (variable,) = (builder.BUILD_VAR for builder in OP_BUILDERS if op == builder.OP)
    monkeypatch.setenv(variable, "1")
    watch(kernel, fails_after=0)
    for _ in range(2):
        with pytest.raises(BuildError, match=f"{variable}=1 requires a kernel.*ptxas is missing"):
            use(ops, op)


def test_the_other_ops_keep_their_kernels(ops, watch):
    watch("pack", fails_after=0)
    launches = watch("scale")
    use(ops, "pack")
    use(ops, "scale")
    assert len(launches) == 3


def test_a_failure_keeps_no_gradient_alive(ops, watch):
    watch("pack", fails_after=0)
    source = torch.ones(3)
    alive = weakref.ref(source)
    gc.disable()
    try:
        ops.pack(torch.empty(3), [0], [source], 0.5)
        del source
        assert alive() is None
    finally:
        gc.enable()


def test_the_ops_that_tests_compare_do_not_fall_back(watch):
    watch("scale", fails_after=0)
    with pytest.raises(RuntimeError, match="ptxas is missing"):
        use(TritonOps(HOST), "scale")


def test_only_a_variants_first_launch_changes_the_cache(ops, watch, monkeypatch, tmp_path):
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ZEROCORE_CACHE_DIR", str(tmp_path))
    launches = watch("scale")
    for dtype, multiplier in itertools.product((FP32, BF16), (1, 0.5)):
        ops.scale([torch.ones(3, dtype=dtype)], multiplier)
    (own,) = map(str, tmp_path.iterdir())
    assert [cache for _, cache in launches] == [own, triton.knobs.cache.dir] * 2
    assert triton.knobs.cache.dir != own


def test_compile_ahead_launches_the_variants_of_a_step(ops, watch):
    launches = {name: watch(name) for name in ("pack", "sum_squares", "scale", "adam")}
    compile_ahead(HOST, [(BF16, FP16, FP32)] * 2, [AdamVariant(FP32, FP32, BF16, FP32)] * 2)
    assert {name: [dtypes for dtypes, _ in each] for name, each in launches.items()} == {
        "pack": [("fp16", "bf16"), ("fp32", "bf16")],
        "sum_squares": [("fp32",)],
        "scale": [("fp32",)],
        "adam": [("fp32", "fp32", "bf16", "fp32")],
    }
    variants = [
        AdamVariant(BF16, torch.int16, BF16, torch.int8),
        AdamVariant(FP32, BF16, None, BF16),
    ]
    compile_ahead(HOST, [], variants)
    adams = [dtypes for dtypes, _ in launches["adam"][1:]]
    assert adams == [("bf16", "int16", "bf16", "int8"), ("fp32", "bf16", "fp32", "bf16")]
