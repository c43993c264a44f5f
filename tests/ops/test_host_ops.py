"""What the C++ ops promise beyond the reference's answer."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from zerocore.errors import UsageError
from zerocore.op_builder import (
    AdamSegment,
    AdamSettings,
    ScaleBuilder,
    Unpacked,
    ops_for,
    reference,
)

HOST = torch.device("cpu")
ADAMW = AdamSettings(lr=0.01, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.1, decoupled=True)


@pytest.fixture
def ops():
    assert ScaleBuilder(HOST).choose().implementation == "C++"
    threads = torch.get_num_threads()
    yield ops_for(HOST)
    torch.set_num_threads(threads)


def step_with_every_op(ops, threads, cuts=1):
    """The norm, and the bytes of all state."""
    torch.set_num_threads(threads)
    state = torch.rand(4, 400_003, generator=torch.Generator().manual_seed(0))
    weight = state[0].bfloat16()
    pieces = list(zip(*(tensor.tensor_split(cuts) for tensor in (*state, weight)), strict=True))
    ops.accumulate(state[1], [state[2], state[3]], False)
    ops.scale([piece[1] for piece in pieces], 0.3)
    ops.adam([AdamSegment(*piece, 2) for piece in pieces], ADAMW, 0.7)
    return ops.sum_squares(list(state)).item(), state.numpy().tobytes(), weight.tolist()


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.half, torch.float32)])
def test_the_kernel_adds_gradients_whose_wire_dtype_differs(ops, monkeypatch, dtypes):
    monkeypatch.delattr(reference, "accumulate")  # It is many times slower.
    source, other = (torch.ones(40, dtype=dtype) for dtype in dtypes)
    total = torch.empty(40)
    ops.accumulate(total, [other, Unpacked([0], [source], 0.5, other.dtype)], True)
    assert total.tolist() == [1.5] * 40


def test_same_bits_for_any_number_of_threads_or_segments(ops):
    expected = step_with_every_op(ops, threads=1)
    for threads, cuts in [(2, 1), (3, 1), (2, 5000)]:
        is_same = step_with_every_op(ops, threads, cuts) == expected
        assert is_same, (threads, cuts)


def test_background_threads_can_call_at_once(ops):
    expected = step_with_every_op(ops, threads=2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: step_with_every_op(ops, 2) == expected, range(2)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(ops):
    torch.set_num_threads(2)
    tensor = torch.ones(300_000).share_memory_()
    ops.scale([tensor], 2.0)
    child = multiprocessing.get_context("fork").Process(target=ops.scale, args=([tensor], 3.0))
    child.start()
    child.join(30)
    child.kill()
    assert tensor.unique().tolist() == [6]


def test_norm_of_50_million_elements(ops):
    piece = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0)) + 1
    exact = 50 * piece.double().square().sum().item()
    assert ops.sum_squares([piece.repeat(50)]).item() == pytest.approx(exact, rel=1e-12)


def test_offsets_beyond_32_bits(ops):
    # Untouched pages of a private mapping read as zeros and take no memory.
    tensor = torch.from_numpy(np.zeros(2**31 + 5, dtype=np.float16))
    tensor[-1] = 3
    assert ops.sum_squares([tensor]).item() == 9


def test_a_moment_without_gradients_reaches_zero_not_a_subnormal(ops):
    master, grad, exp_avg, exp_avg_sq = torch.zeros(4, 20)
    exp_avg.fill_(1.2e-38)
    ops.adam([AdamSegment(master, grad, exp_avg, exp_avg_sq, None, 1)], ADAMW, 1.0)
    assert not exp_avg.view(torch.int32).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"exp_avg": torch.zeros(3)}, "one length, but have 4 and 3"),
        ({"weight": torch.zeros(5, dtype=torch.bfloat16)}, "one length, but have 4 and 5"),
        ({"grad": torch.zeros(4, device="meta")}, "on meta was passed to the ops for cpu"),
        ({"step": 0}, "count from 1"),
    ],
)
def test_a_bad_segment_is_refused_before_any_is_updated(ops, changes, message):
    good = AdamSegment(*torch.ones(4, 4), None, 1)
    with pytest.raises(UsageError, match=message):
        ops.adam([good, good._replace(**changes)], ADAMW, 1.0)
    assert good.master.tolist() == [1] * 4


def test_accumulate_refuses_a_short_part(ops):
    with pytest.raises(UsageError, match="one length"):
        ops.accumulate(torch.zeros(4), [torch.zeros(4), torch.zeros(3)], False)
