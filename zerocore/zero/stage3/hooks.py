"""The hooks through which a stage 3 model tells the scheduler what it is about to use."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from zerocore.comm.order import Order
from zerocore.config import Config
from zerocore.torch_internals import as_plain_tensors, between_graphs, keep_out_of_graphs
from zerocore.zero.blocks import find_blocks
from zerocore.zero.bucket import Bucket
from zerocore.zero.grads.hooks import hookable
from zerocore.zero.params import ParamInfo, lookup
from zerocore.zero.stage3.inner_calls import InnerCall
from zerocore.zero.stage3.policy import prefetch_limits
from zerocore.zero.stage3.reuse import ReusePolicy
from zerocore.zero.stage3.scheduler import scheduler
from zerocore.zero.stage3.sharded_param import is_sharded, unsharders
from zerocore.zero.stage3.state_values import StateValue, show_values


@dataclass
class _Needs:
    module: nn.Module
    unit: object  # Set if the module is the root of a unit.
    buckets: list[Bucket]
    order: Order | None  # Set if peers may need this rank for their all-gathers.
    inner_calls: Sequence[InnerCall] = ()  # Of a block's submodules.


# The hooks are plain functions that look here, by id, so a copy of the model is an ordinary model.
_needs: weakref.WeakValueDictionary[int, _Needs] = weakref.WeakValueDictionary()


def install_hooks(
    model: nn.Module,
    infos: Sequence[ParamInfo],
    buckets: Sequence[Bucket],
    config: Config,
    undo: ExitStack,
) -> None:
    """Unshard `buckets` for the model's forward and backward, until `undo` is closed."""
    if scheduler not in unsharders:
        unsharders.insert(0, scheduler)
    undo.enter_context(scheduler.contexts.watch())
    undo.enter_context(scheduler.transforms.allow())
    limits = prefetch_limits(config, (bucket.plan.numel for bucket in buckets))
    reuse = ReusePolicy(config)
    order = next((bucket.order for bucket in buckets if bucket.needs_peers), None)
    units: dict[str | None, object] = defaultdict(object)
    by_unit: dict[str | None, list[Bucket]] = defaultdict(list)
    for bucket in buckets:
        name, is_slow = bucket.plan.infos[0].unit, bucket.needs_peers or bucket.is_offloaded
        by_unit[name].append(bucket)
        savings = (limits, reuse) if is_slow else (None, None)
        scheduler.policy.add(bucket, units[name], bucket.plan.numel, *savings)
        undo.callback(scheduler.policy.remove, bucket)
        for info in bucket.plan.infos:
            if is_sharded(info.parameter):  # A look at it would unshard it in the midst of tracing.
                keep_out_of_graphs(type(info.parameter))
            if info.dtype.is_floating_point or info.dtype.is_complex:
                _hook_parameter(info, undo)

    ours, own_buckets = {id(info.parameter) for info in infos}, set(buckets)
    blocks = set(find_blocks(model).values())
    in_blocks = {module for block in blocks for module in block.modules()} - {model}
    inner_calls: dict[nn.Module, InnerCall] = {}

    def buckets_of(module: nn.Module, recurse: bool) -> list[Bucket]:
        fragments = filter(None, map(lookup, module.parameters(recurse)))
        return [each.bucket for each in fragments if each.bucket in own_buckets]

    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if buckets_of(module, recurse=False):
            undo.enter_context(module.register_load_state_dict_pre_hook(_load_shards))
            undo.enter_context(module.register_state_dict_post_hook(show_values))
        # Nothing can be unsharded in the middle of a graph, and any part of a block may be one.
        held = buckets_of(module, recurse=module in in_blocks)
        needed = list(dict.fromkeys([*by_unit.get(name, []), *held]))
        if not (needed or module is model or any(id(each) in ours for each in module.parameters())):
            continue
        _needs[id(module)] = needs = _Needs(module, units.get(name), needed, order)
        undo.callback(_forget, needs)
        if module in in_blocks and module not in blocks:  # See Note [Inside a block].
            inner_calls[module] = call = InnerCall(module, needed, _enter)
            call.install()
            undo.callback(call.remove)
        else:
            undo.enter_context(module.register_forward_pre_hook(_enter, prepend=True))
            undo.enter_context(module.register_forward_hook(_leave, always_call=True))
    for needs in filter(None, map(_needs.get, map(id, blocks))):
        needs.inner_calls = [inner_calls[m] for m in needs.module.modules() if m in inner_calls]


def _forget(needs: _Needs) -> None:
    _needs.pop(id(needs.module), None)


def _hook_parameter(info: ParamInfo, undo: ExitStack) -> None:
    """The hooks refer to no engine, since the garbage collector cannot follow them."""
    with hookable(info.parameter) as parameter:
        undo.enter_context(parameter.register_hook(partial(_expect_gradient, weakref.ref(info))))
        if not info.is_trained:
            undo.enter_context(parameter.register_post_accumulate_grad_hook(_drop_gradient))
        undo.callback(id, _full_shape_accumulator(info))  # Which keeps it alive.


def _expect_gradient(reference: weakref.ref[ParamInfo], gradient: torch.Tensor) -> None:
    """Autograd can only store a gradient on a parameter that has its full shape."""
    if (info := reference()) is None or (fragment := lookup(info.parameter)) is None:
        return
    if fragment.bucket.is_unsharded:
        scheduler.use(fragment.bucket)
    elif is_sharded(info.parameter):
        scheduler.lend_shape(fragment.bucket, info.parameter)


def _drop_gradient(parameter: torch.Tensor) -> None:
    model = (fragment := lookup(parameter)) and fragment.bucket.model
    if not (model and model.keeps_gradient(parameter)):
        parameter.grad = None


def _full_shape_accumulator(info: ParamInfo) -> Any:
    """The parameter's autograd node, which remembers the shape that it was made with.

    `Function.apply` would otherwise make it from the empty parameter, since it intercepts nothing.
    """
    with as_plain_tensors(), torch.enable_grad():
        empty = info.parameter.data
        info.parameter.data = empty.new_empty(()).expand(info.shape)
        node = torch.autograd.graph.get_gradient_edge(info.parameter).node
        info.parameter.data = empty
    return node


@between_graphs
def _enter(module: nn.Module, args: Any) -> None:
    if needs := _needs.get(id(module)):
        # Generating from gathered weights must take no round for each token.
        if needs.order is not None and (torch.is_grad_enabled() or not scheduler.gathered):
            scheduler.expect(needs.order)
        for call in needs.inner_calls:
            call.install()
        scheduler.enter(module, needs.unit, needs.buckets)


@between_graphs
def _leave(module: nn.Module, args: Any, output: Any) -> None:
    scheduler.leave(module)


def _load_shards(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` fill sharded parameters, each rank taking its own part."""
    errors: list[str] = rest[-1]
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        fragment, value = lookup(parameter), state.get(prefix + name)
        if fragment is None or not is_sharded(parameter) or not isinstance(value, torch.Tensor):
            continue
        info, bucket = fragment.info, fragment.bucket
        if isinstance(value, StateValue):
            value = value.cpu()
        if value.shape == info.shape or is_sharded(value):  # Which raises, with the remedy.
            with bucket.group.writing_shards(f"load_state_dict ({info.name})"):
                bucket.write(fragment.index, value)
        else:
            errors.append(
                f"size mismatch for {prefix}{name}: the checkpoint has {list(value.shape)} "
                f"and the model has {list(info.shape)}."
            )
        state[prefix + name] = parameter  # torch's own copy then has nothing to do.
