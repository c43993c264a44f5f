"""Communication. As in DeepSpeed, this module also stands in for `torch.distributed`."""

import importlib
from typing import Any

_HOMES = {
    **dict.fromkeys(
        ["init_distributed", "get_local_rank", "get_world_group"], "zerocore.comm.world"
    ),
    "log_summary": "zerocore.comm.summary",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the launcher can read `comm.environment` without loading torch.
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(_HOMES.get(name, "torch.distributed")), name)
