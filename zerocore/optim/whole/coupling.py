"""Noticing that an optimizer makes one parameter's update depend on another.

Note [Coupling]
---------------
A rank steps only the parameters that it owns, so a sum over all of them would be wrong. An
optimizer whose class is not known is therefore watched in every step, by what it does and not by
its results. It couples parameters if:

1. an op mixes tensors that come from two of them, or reads one that is on another rank;
2. it reads a number from one, then from another, and then computes with the first again; or
3. ranks change a value that belongs to no parameter, such as a group's, in different ways.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from zerocore.errors import UnsupportedError
from zerocore.torch_internals import TorchDispatchMode, has_storage, tree_leaves

_ELSEWHERE = "a parameter that is on another rank"


def coupling_error(optimizer: torch.optim.Optimizer, evidence: str) -> UnsupportedError:
    """The refusal, with its remedies."""
    return UnsupportedError(
        f"{type(optimizer).__name__} couples parameters: {evidence}. At stages 1 to 3 each rank "
        "steps only some of them. Set `optimizer.couples_parameters = True` before `initialize`, "
        "and one rank steps them all; or use stage 0. If no parameter's update depends on "
        "another, set it to False."
    )


class CouplingWatch(TorchDispatchMode):
    """Follows which parameter each tensor comes from, and raises; see Note [Coupling]."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Mapping[torch.Tensor, str],
        elsewhere: Iterable[torch.Tensor],
    ) -> None:
        super().__init__()
        self._optimizer = optimizer
        self._origins = WeakIdKeyDictionary()  # A parameter's name, by storage.
        self._read: dict[str, None] = {}  # Those that numbers were read from, in that order.
        for tensor, name in (*names.items(), *((each, _ELSEWHERE) for each in elsewhere)):
            self._origins[tensor.untyped_storage()] = name

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def origin(self, value: Any) -> str | None:
        """The parameter that a tensor was computed from in this step, if any."""
        is_stored = isinstance(value, torch.Tensor) and has_storage(value)
        return self._origins.get(value.untyped_storage()) if is_stored else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if func.namespace == "c10d":
            raise UnsupportedError(
                f"{type(self._optimizer).__name__} communicates between ranks in its step, where "
                "each has other parameters. Use its single-process form, or stage 0."
            )
        if func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)  # These read no elements.
        if not name.startswith(("_foreach_", "_fused_")):
            origin = self._one_origin(name, (args, kwargs))
            result = func(*args, **kwargs)
            self._note(origin, result)
            return result

        lists = [each for each in args if isinstance(each, list | tuple) and each]
        rest = [each for each in args if not isinstance(each, list | tuple)], kwargs
        rows = list(zip(*lists, strict=False))  # One op for each position.
        origins = [self._one_origin(name, (row, rest)) for row in rows]
        result = func(*args, **kwargs)
        for origin, output in zip(origins, result or args[0], strict=False):
            self._note(origin, output)
        return result

    def _one_origin(self, op: str, inputs: Any) -> str | None:
        origins = sorted({each for each in map(self.origin, tree_leaves(inputs)) if each})
        if len(origins) > 1 or _ELSEWHERE in origins:
            raise coupling_error(self._optimizer, f"`{op}` reads {' and '.join(origins[:2])}")
        return origins[0] if origins else None

    def _note(self, origin: str | None, result: Any) -> None:
        if origin is None:
            return
        if origin in self._read and origin != (last := next(reversed(self._read))):
            evidence = f"it reads numbers from {origin} and {last} before it has updated the first"
            raise coupling_error(self._optimizer, evidence)
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and has_storage(output):
                self._origins[output.untyped_storage()] = origin
            elif isinstance(output, bool | int | float | complex):
                self._read[origin] = None
