"""The hooks through which a stage 3 model tells `residency` what it is about to use."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zerocore.config import Config
from zerocore.zero.registry import Entry
from zerocore.zero.released import is_released
from zerocore.zero.residency import Usage, residency
from zerocore.zero.sharded_weights import ShardedWeights
from zerocore.zero.weights import slot_of


class _Needs(NamedTuple):
    unit: object  # Set if the module is the root of a unit.
    buckets: list[ShardedWeights]
    sample: ShardedWeights  # Any of the engine's, for its coordinator and transport.


# The hooks are plain functions that look here, so a copy of the model is an ordinary model.
_needs: weakref.WeakKeyDictionary[nn.Module, _Needs] = weakref.WeakKeyDictionary()


class ModuleHooks:
    """Gathers `sharded` for the model's forward and backward, until `remove`."""

    def __init__(self, model: nn.Module, sharded: Sequence[ShardedWeights], config: Config) -> None:
        self.owner: object = None  # Kept alive by the hooks on the parameters.
        self._sharded = sharded
        self._handles: list[RemovableHandle] = []
        self._accumulators: list[Any] = []
        if not sharded:
            return

        zero = config.zero_optimization
        largest = max(weights.plan.numel for weights in sharded)
        prefetch = min(zero.stage3_prefetch_bucket_size, zero.stage3_max_live_parameters - largest)
        by_unit: dict[str | None, list[ShardedWeights]] = defaultdict(list)
        for weights in sharded:
            by_unit[weights.entries[0].unit].append(weights)
        sample = max(sharded, key=lambda weights: weights.group.size)
        tokens = {name: object() for name in by_unit}
        for name, buckets in by_unit.items():
            for weights in buckets:
                residency.usages[weights] = Usage(tokens[name], max(prefetch, 0))
                for entry in weights.entries:
                    self._hook_parameter(entry, weights)

        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            slots = [slot_of(parameter) for parameter in module.parameters(recurse=False)]
            own = [s.weights for s in slots if s and isinstance(s.weights, ShardedWeights)]
            buckets = list(dict.fromkeys([*by_unit.get(name, []), *own]))
            if buckets or module is model or any(True for _ in module.parameters()):
                _needs[module] = _Needs(tokens.get(name), buckets, sample)
                self._handles += [
                    module.register_forward_pre_hook(_enter, prepend=True),
                    module.register_forward_hook(_leave, always_call=True),
                ]
            if own:
                self._handles.append(module.register_load_state_dict_pre_hook(_load_shards))
        self._model = model

    def remove(self) -> None:
        """Leave the model without hooks. Its parameters stay sharded."""
        for handle in self._handles:
            handle.remove()
        self._accumulators.clear()
        for weights in self._sharded:
            residency.usages.pop(weights, None)
        for module in self._model.modules() if self._sharded else ():
            _needs.pop(module, None)

    def _use_for_gradient(self, weights: ShardedWeights, gradient: torch.Tensor) -> None:
        if not weights.is_all_pinned:
            residency.use(weights)

    def _hook_parameter(self, entry: Entry, weights: ShardedWeights) -> None:
        parameter = entry.parameter
        if not (entry.dtype.is_floating_point or entry.dtype.is_complex):
            return
        required_grad = parameter.requires_grad
        parameter.requires_grad_(True)  # Hooks need it, and must be there if it is unfrozen.
        # Autograd can only store a gradient on a parameter that has its full shape.
        self._handles.append(parameter.register_hook(partial(self._use_for_gradient, weights)))
        if not entry.is_trained:
            self._handles.append(parameter.register_post_accumulate_grad_hook(_drop_gradient))
        if required_grad:
            self._accumulators.append(_full_shape_accumulator(entry))
        parameter.requires_grad_(required_grad)


def _full_shape_accumulator(entry: Entry) -> Any:
    """The parameter's autograd node, which remembers the shape that it was made with.

    `Function.apply` would otherwise make it from the empty parameter, since it intercepts nothing.
    """
    with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
        empty = entry.parameter.data
        entry.parameter.data = empty.new_empty(()).expand(entry.shape)
        node = torch.autograd.graph.get_gradient_edge(entry.parameter).node
        entry.parameter.data = empty
    return node


def _enter(module: nn.Module, args: Any) -> None:
    if needs := _needs.get(module):
        if not needs.sample.needs_no_peers:
            residency.expect(needs.sample.coordinator)
        residency.enter(module, needs.unit, needs.buckets)


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    residency.leave(module)


def _drop_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = None


def _load_shards(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` fill released parameters, each rank taking its own part."""
    errors: list[str] = rest[-1]
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        slot, value = slot_of(parameter), state.get(prefix + name)
        if slot is None or not is_released(parameter) or not isinstance(value, torch.Tensor):
            continue
        entry = slot.weights.entries[slot.index]
        if value.shape == entry.shape or is_released(value):  # Which raises, with the remedy.
            with slot.weights.fence(f"load_state_dict ({entry.name})"):
                slot.weights.write(slot.index, value)
        else:
            errors.append(
                f"size mismatch for {prefix}{name}: the checkpoint has {list(value.shape)} "
                f"and the model has {list(entry.shape)}."
            )
        state[prefix + name] = parameter  # torch's own copy then has nothing to do.
