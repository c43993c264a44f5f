"""zerocore: ZeRO training for PyTorch, behind DeepSpeed's launcher, config and engine API."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are loaded on first use, so that the launcher starts without importing torch.
_HOMES = {
    "Engine": "zerocore.engine.engine",
    "add_config_arguments": "zerocore.engine.initialize",
    "get_accelerator": "zerocore.accelerator",
    "init_distributed": "zerocore.comm.world",
    "initialize": "zerocore.engine.initialize",
    "mark_local": "zerocore.zero.local",
}

__all__ = [
    "Engine",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "errors",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "mark_local",
    "memory",
    "utils",
    "zero",
]

if TYPE_CHECKING:
    from zerocore import checkpointing, comm, errors, memory, utils, zero
    from zerocore.accelerator import get_accelerator
    from zerocore.comm.world import init_distributed
    from zerocore.engine.engine import Engine
    from zerocore.engine.initialize import add_config_arguments, initialize
    from zerocore.zero.local import mark_local


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
