"""DeepSpeed's estimators. The expected numbers are those that DeepSpeed prints."""

import pytest
from torch import nn

from zerocore import memory

TOTAL, LARGEST = 2_849_757_184, 65_798_144


def in_gib(sizes):
    return tuple(round(size / 2**30, 2) for size in sizes)


@pytest.mark.parametrize(
    ("state", "weights", "expected"),
    [(True, True, (71.66, 0.25)), (True, False, (63.70, 5.55)), (False, False, (0.37, 48.02))],
)
def test_stage_3(state, weights, expected, capsys):
    sizes = memory.estimate_zero3_model_states_mem_needs(TOTAL, LARGEST, 1, 1, state, weights)
    assert in_gib(sizes[:2]) == expected and sizes[2] == 4 * LARGEST
    assert "Activations are left out" in capsys.readouterr().out


def test_several_nodes():
    stage2 = memory.estimate_zero2_model_states_mem_needs
    stage3 = memory.estimate_zero3_model_states_mem_needs
    assert stage2(1600, 8, 2) == (153_600, 3200)
    assert stage2(1600, 8, 2, cpu_offload=False) == (76_800, 5000)
    assert stage3(1600, 100, 8, 2) == (21_600, 400, 400)
    assert stage3(1600, 100, 8, 2, zero_init=False) == (76_800, 400, 400)
    assert stage3(1600, 100, 8, 2, cpu_offload_params=False) == (19_200, 600, 400)


def test_tables_for_a_model_count_a_tied_parameter_once(capsys):
    model = nn.Sequential(*(nn.Linear(2**14, 2**14, bias=False, device="meta") for _ in range(3)))
    model[2].weight = model[0].weight
    memory.estimate_zero3_model_states_mem_needs_all_live(model)
    memory.estimate_zero2_model_states_mem_needs_all_live(model)
    text = capsys.readouterr().out
    assert "13.50 GiB |    1.00 GiB | offload_param=cpu, offload_optimizer=cpu, zero_init=1" in text
    assert "3.00 GiB |   10.00 GiB | offload_optimizer=none" in text
    assert text.count("Activations are left out") == 2
