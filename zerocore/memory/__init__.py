"""Planning, measuring and saving memory."""

import importlib
from typing import TYPE_CHECKING, Any

# Names are loaded on first use: every engine imports this package, and few of them plan.
_HOMES = {
    "Breakdown": "breakdown",
    "MemoryReport": "live",
    "Plan": "report",
    "plan": "planner",
    "estimate_zero2_model_states_mem_needs": "estimators",
    "estimate_zero2_model_states_mem_needs_all_cold": "estimators",
    "estimate_zero2_model_states_mem_needs_all_live": "estimators",
    "estimate_zero3_model_states_mem_needs": "estimators",
    "estimate_zero3_model_states_mem_needs_all_cold": "estimators",
    "estimate_zero3_model_states_mem_needs_all_live": "estimators",
}

__all__ = [
    "Breakdown",
    "MemoryReport",
    "Plan",
    "estimate_zero2_model_states_mem_needs",
    "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live",
    "estimate_zero3_model_states_mem_needs",
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
    "plan",
]

if TYPE_CHECKING:
    from zerocore.memory.breakdown import Breakdown
    from zerocore.memory.estimators import (
        estimate_zero2_model_states_mem_needs,
        estimate_zero2_model_states_mem_needs_all_cold,
        estimate_zero2_model_states_mem_needs_all_live,
        estimate_zero3_model_states_mem_needs,
        estimate_zero3_model_states_mem_needs_all_cold,
        estimate_zero3_model_states_mem_needs_all_live,
    )
    from zerocore.memory.live import MemoryReport
    from zerocore.memory.planner import plan
    from zerocore.memory.report import Plan


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
