"""Communication. As in DeepSpeed, this module also stands in for `torch.distributed`."""

import importlib
from typing import Any

_OWN_NAMES = {"init_distributed", "get_local_rank", "get_world_group"}


def __getattr__(name: str) -> Any:
    # Lazy, so that the launcher can read `comm.environment` without loading torch.
    if name.startswith("__"):
        raise AttributeError(name)
    home = "zerocore.comm.world" if name in _OWN_NAMES else "torch.distributed"
    return getattr(importlib.import_module(home), name)
