"""The Triton kernels, as far as they can be checked without a GPU."""

import re
from dataclasses import replace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from zerocore.cli import report
from zerocore.op_builder import (
    AdamSegment,
    AdamSettings,
    triton_adam,
    triton_compile,
    triton_kernels,
)
from zerocore.op_builder.triton_ops import TritonOps

# 128-bit accesses that a thread needs for its eight elements of a tensor.
ACCESSES = {"fp32": 2, "bf16": 1, "fp16": 1}
# Of the variants with narrower state, since all would take a minute. Eight codes are only 64 bits.
NARROW = {
    "adam[fp32,bf16,split,int8_moments]": (4, 2),
    "adam[bf16,bf16_master,bf16_moments]": (4, 3),
}
INTERPRETED = ["test_kernels.py", "test_pack.py", "test_split_master.py", "test_triton_fallback.py"]
INTERPRETED.append("test_narrow_state.py")


@pytest.fixture(scope="module", autouse=True)
def interpreted_run(start_python):
    """Starts first, to run beside the compile."""
    arguments = ["-q", "-p", "no:cacheprovider", *(f"tests/ops/{name}" for name in INTERPRETED)]
    return start_python("-m", "pytest", *arguments, TRITON_INTERPRET=1)


def expected_accesses():
    """Loads and stores in the main loop of each variant."""
    expected = dict(NARROW)
    for dtype, count in ACCESSES.items():
        expected[f"sum_squares[{dtype}]"] = (count, 0)
        expected[f"scale[{dtype}]"] = (count, count)
        expected[f"adam[{dtype}]"] = (6 + count, 6)
        expected[f"adam[{dtype},bf16]"] = expected[f"adam[{dtype},fp16]"] = (7 + count, 7)
        expected[f"adam[{dtype},bf16,split]"] = (6 + count, 6)
        for source, loads in ACCESSES.items():
            expected[f"pack[{dtype},{source}]"] = (loads, count)
    return expected


def is_expected(variant):
    return f"adam[{variant.label}]" in expected_accesses()


def test_every_access_of_the_main_loops_is_128_bits_and_nothing_spills(capsys, monkeypatch):
    variants = [each for each in triton_compile._adam_variants() if is_expected(each)]
    monkeypatch.setattr(triton_compile, "_adam_variants", lambda: variants)
    assert report.main(["--compile", "sm_90"]) == 0
    line = r"sm_90 +(\S+) +ok .* spilled bytes 0, 128-bit loads (\d+), 128-bit stores (\d+)"
    found = re.findall(line, capsys.readouterr().out)
    accesses = {name: (int(loads), int(stores)) for name, loads, stores in found}
    scattered = [name for name in accesses if "column" in name]
    assert len(scattered) == 7
    assert {
        name: accesses[name] for name in accesses if name not in scattered
    } == expected_accesses()


def test_a_compile_failure_is_reported_by_name(capsys, monkeypatch):
    monkeypatch.setitem(triton_kernels.OPTIONS, "num_warps", 3)
    assert report.main(["--compile", "sm_80"]) == 1
    output = capsys.readouterr().out
    assert "power of 2" in output
    assert "adam[fp16,bf16] for sm_80" in output.splitlines()[-1]


def test_a_misspelt_architecture_is_refused(capsys):
    with pytest.raises(SystemExit):
        report.main(["--compile", "sm_90,h100"])
    assert "'h100' is not a GPU architecture" in capsys.readouterr().err


@pytest.mark.parametrize("op", ["sum_squares", "scale", "adam", "pack"])
def test_one_launch_a_call_and_one_compile_for_all_sizes_steps_and_rates(op, monkeypatch):
    kernel = getattr(triton_adam if op == "adam" else triton_kernels, op)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    keys = []  # What Triton would look up in its cache of compiled kernels.
    monkeypatch.setattr(kernel, "run", lambda *args, **_: keys.append(tuple(bind(*args)[1])))

    ops = TritonOps(torch.device("cpu"))
    settings = AdamSettings(1, 0, 0.99, 1e-8, weight_decay=0, decoupled=True)
    calls = [(1, 1, 1), (16, 16, 0.5), (5000, 3, 0), (2, 40_000, 16)]
    for count, length, number in calls:
        tensors = [torch.zeros(length + 1)[count % 2 :][:length]] * count
        segments = [AdamSegment(t, t, t, t, None, step) for step, t in enumerate(tensors, 1)]
        changed = replace(settings, lr=number, weight_decay=number, decoupled=count > 2)
        arguments = {"scale": (tensors, number), "adam": (segments, changed, number)}
        arguments["pack"] = (torch.zeros(count + length), range(count), tensors, number)
        getattr(ops, op)(*arguments.get(op, (tensors,)))

    assert len(keys) == len(calls)
    (key,) = set(keys)
    for name, (kind, _) in zip(kernel.arg_names, key, strict=True):
        assert kind in ("constexpr", triton_compile.ARGUMENT_TYPES.get(name, "fp32"))


def test_kernels_match_pytorch_in_the_interpreter(interpreted_run):
    output, _ = interpreted_run.communicate()
    assert interpreted_run.returncode == 0, output
