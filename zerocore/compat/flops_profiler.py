"""`profiling.flops_profiler`, for a script that chooses itself what is counted."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zerocore.engine.report.flops import FlopCount, count_parameters, show_number
from zerocore.engine.report.profiler import write_profile
from zerocore.errors import UsageError


class FlopsProfiler:
    """The model's forward passes on this rank, from `start_profile` until `stop_profile`."""

    def __init__(
        self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0
    ) -> None:
        self.model, self.recompute_fwd_factor = model, recompute_fwd_factor
        self.started = False
        self._count, self._counting = FlopCount(model), ExitStack()
        self._hidden: tuple[type, ...] = ()

    def start_profile(self, ignore_list: Iterable[type] | None = None) -> None:
        """Modules of the classes in `ignore_list` get no row, but count in their parents'."""
        self.end_profile()
        self._counting.enter_context(self._count.counting())
        self.started, self._hidden = True, tuple(ignore_list or ())

    def stop_profile(self) -> None:
        self._counting.close()

    def reset_profile(self) -> None:
        self._count.clear()

    def end_profile(self) -> None:
        self.stop_profile()
        self.reset_profile()
        self.started = False

    def get_total_flops(self, as_string: bool = False) -> Any:
        flops = self._count.flops(self.model)
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> Any:
        macs = self.get_total_flops() // 2
        return macs_to_string(macs) if as_string else macs

    def get_total_params(self, as_string: bool = False) -> Any:
        size = count_parameters(self.model)
        return params_to_string(size) if as_string else size

    def get_total_duration(self, as_string: bool = False) -> Any:
        seconds = self._count.seconds(self.model)
        return duration_to_string(seconds) if as_string else seconds

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | None = None,
    ) -> None:
        forward = self.get_total_flops()
        lines = [
            f"FLOPs of step {profile_step} on this rank",
            f"parameters: {self.get_total_params():,}",
            f"forward: {show_number(forward)}FLOP",
            f"backward: {show_number((2 + self.recompute_fwd_factor) * forward)}FLOP (estimated)",
            *self._count.tables(module_depth, top_modules, detailed, self._hidden),
        ]
        write_profile(lines, output_file)


def get_model_profile(
    model: nn.Module,
    input_shape: tuple[int, ...] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | None = None,
    ignore_modules: Iterable[type] | None = None,
    mode: str = "forward",
) -> tuple[Any, Any, Any]:
    """The FLOPs, multiply-adds and parameters of one call. The model is left in eval mode."""
    if mode not in ("forward", "generate"):
        raise UsageError(f'mode is {mode!r}. Use "forward" or "generate".')
    if input_shape is not None:
        like = next(model.parameters(), torch.empty(0))
        args = [torch.zeros(input_shape, dtype=like.dtype, device=like.device)]
    if not (args or kwargs):
        raise UsageError("get_model_profile has no input. Pass input_shape, args or kwargs.")
    call: Any = model.eval() if mode == "forward" else model.eval().generate
    for _ in range(warm_up):
        call(*args, **kwargs or {})
    profiler = FlopsProfiler(model)
    profiler.start_profile(ignore_modules)
    try:
        call(*args, **kwargs or {})
    finally:
        profiler.stop_profile()
    if print_profile:
        profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
    totals = profiler.get_total_flops, profiler.get_total_macs, profiler.get_total_params
    flops, macs, parameters = (total(as_string) for total in totals)
    return flops, macs, parameters


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    return show_number(num, units, precision)


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    return f"{show_number(flops, units, precision)}FLOPS"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    return f"{show_number(macs, units, precision)}MACs"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """With B for a billion."""
    shown = show_number(params_num, units and units.replace("B", "G"), precision)
    return shown.replace("G", "B").strip()


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    return f"{show_number(duration, units, precision)}s"
