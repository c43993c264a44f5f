import pytest

from zerocore.log import warn_once


@pytest.fixture(autouse=True)
def fresh_first_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    warn_once.cache_clear()
