import contextlib
import importlib.util
import os
import pkgutil
import sys

import pytest
import torch

from tests.compat.environment import OFFLINE, switch_to_frameworks
from tests.ranks import RankPool
from zerocore.compat.alias import SHIM


def caller(pools, key, prepare=lambda: None):
    """A function that calls one of tests/compat/clients/ on two ranks."""

    def become_deepspeed():
        sys.path.insert(0, str(SHIM))  # What the launcher's PYTHONPATH does.
        prepare()
        torch.set_default_device(None)
        os.environ.update(OFFLINE, LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")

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
def framework(_pools, request):
    """As `clients`, with the packages of requirements/frameworks.txt.

    Each test module gets new ranks, since these frameworks patch transformers as they are imported.
    Its `FIRST_PATHS` go before those packages.
    """
    first_paths = getattr(request.module, "FIRST_PATHS", [])
    yield caller(_pools, "framework", lambda: switch_to_frameworks(first_paths))
    with contextlib.suppress(KeyError):
        _pools.pop("framework").close()


@pytest.fixture(scope="session")
def llama(clients, tmp_path_factory):
    """The folder of a tiny pretrained model and its tokenizer."""
    folder = tmp_path_factory.mktemp("llama")
    clients("common.save_llama", folder)
    return folder
