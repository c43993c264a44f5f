"""Counting a model's floating-point operations, module by module, on torch's `FlopCounterMode`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import flop_counter
from torch.utils.module_tracker import ModuleTracker

from zerocore.accelerator import Event, get_accelerator
from zerocore.zero.backward import backward_pass
from zerocore.zero.stage3.sharded_param import full_shape

_PREFIXES = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1.0, "m": 1e-3, "u": 1e-6}


class FlopCount:
    """Of matrix products, convolutions and attention, at 2 for each multiply-add, on this rank."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.total = 0  # Of all that ran while counting, backward included.
        self._flops: Counter[nn.Module] = Counter()  # Of forward, with the modules that it called.
        self._spans: dict[nn.Module, list[tuple[Event, Event]]] = defaultdict(list)

    def clear(self) -> None:
        self.total = 0
        self._flops.clear()
        self._spans.clear()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """A block whose operations are added to the counts. Compiled code runs uncompiled in it."""
        counter = flop_counter.FlopCounterMode(display=False, custom_mapping=_more_formulas())
        counter.mod_tracker = _NoTracker()
        calls: dict[nn.Module, list[tuple[int, Event]]] = defaultdict(list)

        def enter(module: nn.Module, *_: Any) -> None:
            if not backward_pass.is_running:  # Recomputation is part of backward.
                calls[module].append((counter.get_total_flops(), _now()))

        def leave(module: nn.Module, *_: Any) -> None:
            if calls[module] and not backward_pass.is_running:
                before, start = calls[module].pop()
                if not calls[module]:
                    self._flops[module] += counter.get_total_flops() - before
                    self._spans[module].append((start, _now()))

        with ExitStack() as undo:
            for module in self.model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(enter))
                    undo.enter_context(module.register_forward_hook(leave, always_call=True))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(counter)
            yield
        self.total += counter.get_total_flops()

    def flops(self, module: nn.Module) -> int:
        """Of its forward. One that was never called, such as a list, has its children's."""
        if module in self._flops:
            return self._flops[module]
        return sum(map(self.flops, module.children()))

    def seconds(self, module: nn.Module) -> float:
        """Likewise. Counting slows the host, so this is only a guide."""
        if module not in self._spans:
            return sum(map(self.seconds, module.children()))
        self._spans[module][-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in self._spans[module]) / 1000

    def tables(
        self, module_depth: int, top_modules: int, detailed: bool, hidden: Collection[type] = ()
    ) -> list[str]:
        """The costliest classes at each depth down to `module_depth`, and each module's share."""
        rows = [row for row in _walk(self.model, "model", 0) if type(row[2]) not in hidden]
        by_depth: dict[int, Counter[str]] = defaultdict(Counter)
        for depth, _, module in rows:
            if module_depth < 0 or depth <= module_depth:
                by_depth[depth][type(module).__name__] += self.flops(module)
        lines = ["", "Most forward FLOPs, by class:"]
        for depth, classes in sorted(by_depth.items()):
            top = (f"{name} {show_number(n)}FLOP" for name, n in classes.most_common(top_modules))
            lines.append(f"  depth {depth}: {', '.join(top)}")
        if not detailed:
            return lines
        labels = [f"{'  ' * depth}{name} ({type(each).__name__})" for depth, name, each in rows]
        width, whole = max(map(len, labels), default=0), self.flops(self.model) or 1
        lines += ["", f"{'module':<{width}}{'parameters':>12}{'FLOPs':>12}{'share':>8}{'ms':>10}"]
        for label, (_, _, module) in zip(labels, rows, strict=True):
            flops, size = self.flops(module), count_parameters(module)
            lines.append(
                f"{label:<{width}}{show_number(size):>12}{show_number(flops):>12}"
                f"{flops / whole:>8.1%}{1000 * self.seconds(module):>10.2f}"
            )
        return lines


def count_parameters(module: nn.Module) -> int:
    """Their elements, wherever those are."""
    return sum(full_shape(parameter).numel() for parameter in module.parameters())


def show_number(number: float, units: str | None = None, precision: int = 2) -> str:
    """'1.5 G' or '12 ', ready for a unit. `units` sets the prefix."""
    if units is None:
        units = next((name for name, size in _PREFIXES.items() if abs(number) >= size), "")
    return f"{round(number / _PREFIXES[units], precision):.15g} {units}"


class _NoTracker(ModuleTracker):
    """torch's own hooks the inputs and outputs of all modules, which keeps their graphs alive."""

    def __enter__(self) -> "_NoTracker":
        return self

    def __exit__(self, *args: Any) -> None:
        """There is nothing to undo."""


def _more_formulas() -> dict[Any, Any]:
    """For what torch's table lacks: attention on the CPU, and the products of grouped experts."""

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    def attention_backward(_: Any, query: Any, key: Any, value: Any, *__: Any, **___: Any) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])

    def grouped_product(left: Any, right: Any, *_: Any, **__: Any) -> int:
        return 2 * math.prod(left if len(right) == 3 else left[-2:]) * right[-1]

    formulas = {
        "_scaled_dot_product_flash_attention_for_cpu": attention,
        "_scaled_dot_product_flash_attention_for_cpu_backward": attention_backward,
        "_grouped_mm": grouped_product,
    }
    aten = torch.ops.aten
    return {getattr(aten, name): each for name, each in formulas.items() if hasattr(aten, name)}


def _walk(module: nn.Module, name: str, depth: int) -> Iterator[tuple[int, str, nn.Module]]:
    yield depth, name, module
    for child_name, child in module.named_children():
        yield from _walk(child, child_name, depth + 1)


def _now() -> Event:
    event = get_accelerator().Event(enable_timing=True)
    event.record()
    return event
