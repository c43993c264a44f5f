"""The two properties through which a script reaches a parameter's memory: `data` and `ds_tensor`.

They are put on `nn.Parameter` when the first bucket is made, since torch and other libraries test
for exactly that class. For a parameter that is in no bucket they change nothing.
"""

import functools

import torch
from torch import nn

from zerocore.torch_internals import get_data, never_a_graph, set_data
from zerocore.zero.params import Fragment, lookup


@functools.cache
def install_properties() -> None:
    """Have `Edits` hear of both; see Note [Edits]."""
    nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]
    nn.Parameter.ds_tensor = property(_get_shard, _set_shard)  # type: ignore[attr-defined]


@never_a_graph()
def _get_data(parameter: nn.Parameter) -> torch.Tensor:
    alias = get_data(parameter)
    if (fragment := lookup(parameter)) and not fragment.bucket.plan.sharding.reshards:
        fragment.bucket.edits.watch(fragment.index, alias)
    return alias


@never_a_graph()
def _set_data(parameter: nn.Parameter, value: torch.Tensor) -> None:
    set_data(parameter, value)
    if (fragment := lookup(parameter)) and not fragment.bucket.plan.sharding.reshards:
        fragment.bucket.edits.note_write(fragment.index)


@never_a_graph()
def _get_shard(parameter: nn.Parameter) -> torch.Tensor:
    if fragment := _at_stage_3(parameter):
        return fragment.bucket.loans.lend(fragment.index)
    if "ds_tensor" not in vars(parameter):
        raise AttributeError(f"{type(parameter).__name__!r} object has no attribute 'ds_tensor'")
    return vars(parameter)["ds_tensor"]


@never_a_graph()
def _set_shard(parameter: nn.Parameter, value: torch.Tensor) -> None:
    if fragment := _at_stage_3(parameter):
        fragment.bucket.loans.replace(fragment.index, value)
    else:
        vars(parameter)["ds_tensor"] = value


def _at_stage_3(parameter: nn.Parameter) -> Fragment | None:
    fragment = lookup(parameter)
    return fragment if fragment and fragment.bucket.plan.stage == 3 else None
