"""ZeRO: which rank holds which elements, and when they move."""

from typing import Any

from zerocore.zero.stage3.gathered import GatheredParameters, unwrap_model_for_generation
from zerocore.zero.stage3.init import Init
from zerocore.zero.stage3.sharded_param import ZeroParamStatus

__all__ = [
    "GatheredParameters",
    "Init",
    "MiCS_Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unwrap_model_for_generation",
]


MiCS_Init = Init  # `initialize` shards anew by the config, so MiCS needs no other.


def register_external_parameter(module: Any, parameter: Any) -> None:
    """Not needed, since any use of a parameter during forward unshards it. Scripts may call it."""
