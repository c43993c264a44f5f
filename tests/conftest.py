import os
import sys
from pathlib import Path

import cloudpickle
import pytest

# The fork server finds tests.ranks through the environment, not through pytest's path.
_ROOT = str(Path(__file__).parents[1])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker gets every test of the shared pools, so that they are started only once.

    The other takes the rest file by file. Those mostly wait or use one core, and so fill the gaps.
    """
    if config.getoption("loadgroup", False):
        for item in items:
            group = "pools" if "_pools" in item.fixturenames else item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def _pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def ranks(_pools, request):
    """`ranks(n)` is a pool of n rank processes, shared by all tests; see tests/ranks.py."""
    from tests.ranks import RankPool

    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])

    def get(size):
        if size in _pools and not _pools[size].is_healthy:
            _pools.pop(size).close()
        if size not in _pools:
            _pools[size] = RankPool(size)
        return _pools[size]

    return get


@pytest.fixture
def fresh_ranks(request):
    """`fresh_ranks(n, timeout=60)` is a pool for this test alone, whose ranks may die."""
    from tests.ranks import RankPool

    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])
    pools = []

    def make(size, timeout=60):
        pools.append(RankPool(size, timeout))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()
