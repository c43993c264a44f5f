from unittest import mock

import pytest

from zerocore import get_accelerator


@pytest.fixture(scope="session")
def cpu_ranks():
    """`cpu_ranks(n)` is like `ranks(n)`, but stays on the CPU where there are GPUs."""
    from tests.ranks import RankPool

    pools = {}

    def get(size):
        if size in pools and not pools[size].is_healthy:
            pools.pop(size).close()
        if size not in pools:
            with mock.patch.object(get_accelerator(), "device_count", lambda: 0):
                pools[size] = RankPool(size, timeout=60)
        return pools[size]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def traces(cpu_ranks, tmp_path_factory):
    """`traces(name)` has each rank's trace of that scenario, which runs only once."""
    from tests.streams.scenarios import SCENARIOS

    recorded = {}

    def record(name):
        if name not in recorded:
            recorded[name] = []  # If it fails, it fails one test.
            scenario, folder = SCENARIOS[name], tmp_path_factory.mktemp("streams")
            recorded[name] = cpu_ranks(scenario.ranks).run(scenario.record, folder)
        return recorded[name]

    return record
