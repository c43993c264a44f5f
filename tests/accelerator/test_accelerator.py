"""The interface, on every accelerator that is present."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from zerocore.accelerator import cgroup, choice, get_accelerator, set_accelerator
from zerocore.accelerator.cpu import CpuAccelerator
from zerocore.accelerator.cuda import CudaAccelerator
from zerocore.errors import ConfigError

PRESENT = [each for each in (CudaAccelerator(), CpuAccelerator()) if each.is_available()]
MIB = 1 << 20


@pytest.fixture(params=PRESENT, ids=lambda each: each.name)
def accelerator(request):
    return request.param


@pytest.fixture
def environment(monkeypatch):
    for variable in choice.VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    return monkeypatch


def test_the_best_accelerator_is_detected(environment):
    assert choice.choose_accelerator().name == ("cuda" if torch.cuda.is_available() else "cpu")


def test_zerocores_variable_goes_before_deepspeeds(environment):
    environment.setenv("DS_ACCELERATOR", "xpu")
    with pytest.raises(ValueError, match=r"DS_ACCELERATOR=xpu .* cuda or cpu"):
        choice.choose_accelerator()
    environment.setenv("ZEROCORE_ACCELERATOR", "cpu")
    assert choice.choose_accelerator().name == "cpu"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_naming_an_absent_accelerator_is_an_error(environment):
    environment.setenv("ZEROCORE_ACCELERATOR", "cuda")
    with pytest.raises(ConfigError, match="no such device"):
        choice.choose_accelerator()


def test_the_singleton_can_be_replaced():
    original, replacement = get_accelerator(), CpuAccelerator()
    assert get_accelerator() is original
    set_accelerator(replacement)
    current = get_accelerator()
    set_accelerator(original)
    assert current is replacement


def test_device_names_are_ones_that_torch_takes(accelerator):
    accelerator.set_device(0)
    for name in (
        accelerator.device_name(),
        accelerator.device_name(0),
        accelerator.current_device_name(),
    ):
        tensor = torch.zeros(1).to(name)
        assert tensor.device == accelerator.device()
        assert accelerator.on_accelerator(tensor)
    assert not accelerator.on_accelerator(torch.zeros(1, device="meta"))
    assert torch.distributed.is_backend_available(accelerator.communication_backend_name())


def test_a_stream_is_current_only_in_its_block_and_thread(accelerator):
    side, default = accelerator.Stream(), accelerator.default_stream()
    with accelerator.stream(side), accelerator.stream(None), ThreadPoolExecutor(1) as pool:
        assert accelerator.current_stream() == side != default
        assert pool.submit(accelerator.current_stream).result() == default
    assert accelerator.current_stream() == default


def test_events_order_and_time_work(accelerator):
    side = accelerator.Stream()
    start, end = (accelerator.Event(enable_timing=True) for _ in range(2))
    with accelerator.stream(side):
        start.record()
        ones = torch.ones(1000, device=accelerator.device())
    accelerator.current_stream().wait_event(side.record_event(end))
    accelerator.record_stream(ones, accelerator.current_stream())
    assert ones.sum().item() == 1000
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0


def test_the_peak_outlives_an_allocation_until_it_is_reset(accelerator):
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    tensor = torch.ones(128 * MIB, dtype=torch.uint8, device=accelerator.device())
    assert accelerator.memory_allocated() - before == pytest.approx(128 * MIB, rel=0.2)
    del tensor
    accelerator.empty_cache()
    assert accelerator.max_memory_allocated() - before == pytest.approx(128 * MIB, rel=0.2)
    accelerator.reset_peak_memory_stats()
    assert accelerator.max_memory_allocated() - before < 32 * MIB
    assert 0 < accelerator.available_memory() <= accelerator.total_memory()


@pytest.mark.parametrize("numel", [0, 5, 16 * MIB + 1])
@pytest.mark.parametrize("pinned", [False, True])
def test_host_buffers_ignore_the_default_device(accelerator, numel, pinned):
    with torch.device("meta"):
        buffer = accelerator.empty_host(numel, torch.bfloat16, pinned)
    assert (buffer.shape, buffer.dtype, buffer.is_cpu) == ((numel,), torch.bfloat16, True)
    if numel:
        assert accelerator.is_pinned(buffer) == (pinned and accelerator.name != "cpu")


def test_seeds_and_saved_states_repeat_random_numbers(accelerator):
    def draw():
        return torch.rand(4, device=accelerator.device()).tolist()

    accelerator.manual_seed(7)
    first, state, second = draw(), accelerator.get_rng_state(), draw()
    accelerator.set_rng_state(state)
    assert draw() == second != first
    accelerator.manual_seed_all(7)
    assert (accelerator.initial_seed(), draw()) == (7, first)


def test_usable_cores_follow_affinity(accelerator):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    cores = accelerator.usable_cores()
    os.sched_setaffinity(0, allowed)
    assert cores == 1


def test_cgroup_limits_bound_cores_and_memory(accelerator, monkeypatch):
    monkeypatch.setattr(cgroup, "core_limit", lambda: 0.5)
    monkeypatch.setattr(cgroup, "memory_left", lambda: 1000)
    assert (accelerator.usable_cores(), accelerator.available_host_memory()) == (1, 1000)
