"""A rank that offloads moves to the cores near its device, unless that would starve it."""

import os
from unittest import mock

import psutil
import pytest
import torch

from tests.parity import Net, adamw, config_for, engine_for, seeded
from zerocore.accelerator import get_accelerator, host
from zerocore.zero.numa import Place, threads_if_bound

ALL, LEFT, RIGHT = range(64), range(32), range(32, 64)


@pytest.mark.parametrize(
    ("ranks_cores", "threads"),
    [
        ([(ALL, LEFT)] * 4 + [(ALL, RIGHT)] * 4, 8),
        ([(ALL, LEFT)], 32),
        ([(ALL, ALL)] * 2, None),  # One node.
        ([(ALL, ())], None),  # The system does not tell.
        ([(ALL, range(8))], None),  # One of eight nodes would leave most cores idle.
        ([(range(31, 64), [31])] * 2, None),  # A scheduler gave the job other cores.
        ([(range(8), range(8)), (range(8, 16), range(8, 16))], None),  # Bound by the launcher.
    ],
)
def test_when_to_bind(ranks_cores, threads):
    places = [Place("a", frozenset(allowed), frozenset(near)) for allowed, near in ranks_cores]
    keys = [place._replace(host=name).key for place in places for name in "ab"]
    assert threads_if_bound(places[0], keys) == threads


def test_a_devices_cores_come_from_sysfs(tmp_path):
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0/local_cpus").write_text("03,0000000c\n")
    assert host.cores_near("0000:3b:00.0", tmp_path) == {2, 3, 32, 33}
    assert host.cores_near("0000:5e:00.0", tmp_path) == set()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_offload_binds_every_thread(fresh_ranks):
    def check():
        def bound_to():
            return {frozenset(os.sched_getaffinity(t.id)) for t in psutil.Process().threads()}

        cores = sorted(os.sched_getaffinity(0))
        near = frozenset(cores[len(cores) // 2 :])
        torch.set_num_threads(len(cores))
        with mock.patch.object(get_accelerator(), "cores_near_device", lambda: near):
            with engine_for(seeded(Net), config_for(2), adamw):
                assert bound_to() == {frozenset(cores)}
            with engine_for(seeded(Net), config_for(2, zero={"cpu_offload": True}), adamw):
                assert bound_to() == {near} and torch.get_num_threads() == len(near)

    fresh_ranks(1).run(check)
