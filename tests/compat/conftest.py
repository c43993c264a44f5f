import importlib.util
import os
import pkgutil
import sys

import pytest
import torch

from tests.ranks import RankPool
from zerocore.compat.alias import SHIM


@pytest.fixture(scope="session")
def clients(_pools):
    """`clients("module.function", ...)` is that function's result on each of two ranks.

    The modules are in tests/compat/clients/. Only these ranks import transformers, which is slow.
    """
    for name in ("transformers", "accelerate", "peft", "trl", "datasets"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")

    def become_deepspeed():
        sys.path.insert(0, str(SHIM))  # What the launcher's PYTHONPATH does.
        torch.set_default_device(None)
        os.environ.update(LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

    def call(function, *args, **kwargs):
        if "clients" in _pools and not _pools["clients"].is_healthy:
            _pools.pop("clients").close()
        if "clients" not in _pools:
            _pools["clients"] = RankPool(2)
            _pools["clients"].run(become_deepspeed)
        name = f"tests.compat.clients.{function}"
        return _pools["clients"].run(lambda: pkgutil.resolve_name(name)(*args, **kwargs))

    return call


@pytest.fixture(scope="session")
def llama(clients, tmp_path_factory):
    """The folder of a tiny pretrained model and its tokenizer."""
    folder = tmp_path_factory.mktemp("llama")
    clients("common.save_llama", folder)
    return folder
