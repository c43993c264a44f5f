"""ZeRO: which rank holds which elements, and when they move."""

from typing import Any

from zerocore.zero import loading  # noqa: F401 (it fills `released.answers`)
from zerocore.zero.construction import Init
from zerocore.zero.gathered import GatheredParameters
from zerocore.zero.released import ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


def register_external_parameter(module: Any, parameter: Any) -> None:
    """Not needed, since any use of a parameter during forward gathers it. Scripts may call it."""
