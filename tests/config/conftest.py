import pytest

from zerocore.config import keys
from zerocore.log import warn_once


@pytest.fixture(autouse=True)
def fresh_first_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    warn_once.cache_clear()


@pytest.fixture
def all_built(monkeypatch):
    """Let through the sections that this version only has the types of."""
    for path in list(keys.NOT_BUILT):
        monkeypatch.delitem(keys.NOT_BUILT, path)
