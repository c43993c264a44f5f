"""zerocore: ZeRO training for PyTorch, behind DeepSpeed's launcher, config and engine API."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are loaded on first use, so that the launcher starts without importing torch.
_HOMES = {
    "Engine": "zerocore.engine.engine",
    "DistributedAttention": "zerocore.parallel.sequence.exchange",
    "TiledFusedLogitsLoss": "zerocore.recompute.tiles",
    "TiledMLP": "zerocore.recompute.tiles",
    "UlyssesSPAttentionHF": "zerocore.parallel.sequence.attention",
    "UlyssesSPDataLoaderAdapter": "zerocore.parallel.sequence.loader",
    "sequence_tiled_compute": "zerocore.recompute.tiles",
    "tp_model_init": "zerocore.zero.tensor_parallel",
    "add_config_arguments": "zerocore.engine.initialize",
    "get_accelerator": "zerocore.accelerator",
    "init_distributed": "zerocore.comm.world",
    "initialize": "zerocore.engine.initialize",
    "mark_local": "zerocore.zero.local",
}

__all__ = [
    "DistributedAttention",
    "Engine",
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "errors",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "mark_local",
    "memory",
    "sequence_tiled_compute",
    "tp_model_init",
    "utils",
    "zero",
]

if TYPE_CHECKING:
    from zerocore import checkpointing, comm, errors, memory, utils, zero
    from zerocore.accelerator import get_accelerator
    from zerocore.comm.world import init_distributed
    from zerocore.engine.engine import Engine
    from zerocore.engine.initialize import add_config_arguments, initialize
    from zerocore.parallel.sequence.attention import UlyssesSPAttentionHF
    from zerocore.parallel.sequence.exchange import DistributedAttention
    from zerocore.parallel.sequence.loader import UlyssesSPDataLoaderAdapter
    from zerocore.recompute.tiles import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute
    from zerocore.zero.local import mark_local
    from zerocore.zero.tensor_parallel import tp_model_init


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
