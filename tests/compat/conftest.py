import contextlib
import importlib.util
import os
import pkgutil
import sys

import pytest
import torch

from tests.compat.environment import VARIABLES, switch_to_frameworks
from tests.ranks import RankPool
from zerocore.compat.alias import SHIM


def caller(pools, key, has_frameworks=False):
    """A function that calls one of tests/compat/clients/ on two ranks."""

    def become_deepspeed():
        sys.path.insert(0, str(SHIM))  # What the launcher's PYTHONPATH does.
        if has_frameworks:
            switch_to_frameworks()
        torch.set_default_device(None)
        os.environ.update(VARIABLES, LOCAL_WORLD_SIZE="2")

    def call(function, *args, **kwargs):
        if key in pools and not pools[key].is_healthy:
            pools.pop(key).close()
        if key not in pools:
            pools[key] = RankPool(2)
            pools[key].run(become_deepspeed)
        name = f"tests.compat.clients.{function}"
        return pools[key].run(lambda: pkgutil.resolve_name(name)(*args, **kwargs))

    return call


@pytest.fixture(scope="session")
def clients(_pools):
    """`clients("module.function", ...)` is that function's result on each of two ranks.

    The modules are in tests/compat/clients/. Only these ranks import transformers, which is slow.
    """
    for name in ("transformers", "accelerate", "peft", "trl", "datasets"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    return caller(_pools, "clients")


@pytest.fixture(scope="module")
def framework(_pools):
    """As `clients`, with the packages of requirements/frameworks.txt.

    Each test module gets new ranks, since these frameworks patch transformers as they are imported.
    """
    yield caller(_pools, "framework", has_frameworks=True)
    with contextlib.suppress(KeyError):
        _pools.pop("framework").close()


@pytest.fixture(scope="session")
def llama(clients, tmp_path_factory):
    """The folder of a tiny pretrained model and its tokenizer."""
    folder = tmp_path_factory.mktemp("llama")
    clients("common.save_llama", folder)
    return folder
