"""The methods of a stage 3 parameter. The `ds_*` attributes that need no code are in zero/."""

import functools
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from torch import nn

from zerocore.comm.collectives import Handle
from zerocore.compat import groups
from zerocore.zero.params import Fragment, lookup
from zerocore.zero.stage3.gathered import GatheredParameters
from zerocore.zero.stage3.init import shard_alone

_Parameters = Iterable[nn.Parameter] | None

# What `all_gather` has opened and `partition` will close, by the parameter's id.
_gathered: dict[int, GatheredParameters] = {}


class _AtStage3:
    """An attribute of `nn.Parameter` that only stage 3 parameters have, since scripts test so."""

    def __init__(self, name: str, get: Callable[[Fragment], Any]) -> None:
        self._name, self._get = name, get

    def __get__(self, parameter: nn.Parameter | None, owner: type) -> Any:
        if parameter is None:
            return self
        if (fragment := lookup(parameter)) is None or fragment.bucket.plan.stage != 3:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return self._get(fragment)


def partition_numel(own: Fragment) -> int:
    """The length of an even share. This rank's `ds_tensor` may be longer or shorter."""
    return -(-own.info.shape.numel() // len(own.info.placement.ranks))


def ds_summary(own: Fragment) -> dict[str, Any]:
    parameter: Any = own.info.parameter
    return {
        "id": parameter.ds_id,
        "status": parameter.ds_status.name,
        "numel": parameter.numel(),
        "ds_numel": parameter.ds_numel,
        "shape": tuple(parameter.shape),
        "ds_shape": tuple(parameter.ds_shape),
        "requires_grad": parameter.requires_grad,
        "persist": parameter.ds_persist,
    }


def all_gather(
    own: Fragment, param_list: _Parameters = None, async_op: bool = False, hierarchy: int = 0
) -> Handle[None] | None:
    """Unshard these parameters, or this one, until `partition`."""
    for parameter in param_list or [own.info.parameter]:
        if id(parameter) not in _gathered:
            block = GatheredParameters(parameter)
            block.__enter__()
            _gathered[id(parameter)] = block
    return Handle(None) if async_op else None


def all_gather_coalesced(own: Fragment, params: _Parameters, *options: Any, **named: Any) -> Any:
    return all_gather(own, params, async_op=True)


def partition(
    own: Fragment,
    param_list: _Parameters = None,
    hierarchy: int = 0,
    has_been_updated: bool = False,
) -> None:
    """Undo `all_gather`. With `has_been_updated` the first rank's edits are kept."""
    for parameter in param_list or [own.info.parameter]:
        if block := _gathered.pop(id(parameter), None):
            block.modifier_rank = 0 if has_been_updated else None
            block.__exit__(None, None, None)


def convert_to_zero_parameters(own: Fragment, param_list: Iterable[nn.Parameter]) -> None:
    """Shard more parameters as this one is sharded, from the first rank's values."""
    bucket = own.bucket
    for parameter in param_list:
        if lookup(parameter) is None:
            shard_alone(parameter, "A parameter", bucket.group.through_backend(), bucket.home)


_METHODS = (
    *(all_gather, all_gather_coalesced, partition),
    *(convert_to_zero_parameters, ds_summary, partition_numel),
)
_GETTERS: dict[str, Callable[[Fragment], Any]] = {
    "ds_persist": lambda own: not own.bucket.plan.sharding.reshards,
    "ds_process_group": lambda own: groups.get_shard_group(),
    **{method.__name__: functools.partial(MethodType, method) for method in _METHODS},
}
PARAMETER_NAMES = {name: _AtStage3(name, get) for name, get in _GETTERS.items()}
