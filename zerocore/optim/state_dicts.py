"""`state_dict` and `load_state_dict` of the script's own optimizer, while an engine has its state.

Where the state is sharded, `state_dict` gives this rank's share, since one rank may call it alone.
A label in its first group, which torch's loading keeps, stops it from passing for all of the state.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.params import Fragment, lookup_trained

_LABEL = "zerocore_share"
_REMEDY = "Use engine.save_checkpoint and engine.load_checkpoint"


def install(source: Optimizer, undo: ExitStack) -> None:
    """Add the hooks, until `undo` is closed."""
    loader = _Loader()
    undo.enter_context(source.register_state_dict_post_hook(_label_share))
    undo.enter_context(source.register_load_state_dict_pre_hook(loader.take))
    undo.enter_context(source.register_load_state_dict_post_hook(loader.give, prepend=True))


def check_share(source: Optimizer, groups: Sequence[dict[str, Any]]) -> None:
    """Refuse groups that came with any share but this rank's, and remove their label."""
    if groups and _LABEL in groups[0]:
        if groups[0][_LABEL] != _share_of(source):
            raise UsageError(
                "This state_dict has only one rank's share of the optimizer's state. It loads "
                f"after `initialize`, on that rank of a job of the same shape. {_REMEDY}."
            )
        del groups[0][_LABEL]


def _label_share(source: Optimizer, state_dict: dict[str, Any]) -> None:
    states = state_dict["state"].items()
    state_dict["state"] = {k: dict(v) if isinstance(v, dict) else v for k, v in states}
    if (share := _share_of(source)) is not None:
        state_dict["param_groups"][0][_LABEL] = share
        warn_once(f"Your optimizer's state_dict() has only this rank's share. {_REMEDY}.")


class _Loader:
    """It keeps the state from torch, which would copy all of it, in the weights' 16 bits."""

    def __init__(self) -> None:
        self._taken: dict[Fragment, dict[str, Any]] = {}

    def take(self, source: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        groups, rest = [dict(each) for each in state_dict["param_groups"]], {**state_dict["state"]}
        check_share(source, groups)
        keys = (key for group in groups for key in group["params"])
        pairs = zip(keys, _fragments(source), strict=False)  # torch refuses other lengths.
        self._taken = {each: rest.pop(key) for key, each in pairs if each and key in rest}
        return state_dict | {"state": rest, "param_groups": groups}

    def give(self, source: Optimizer) -> None:
        taken, self._taken = self._taken, {}
        if (first := next(filter(None, _fragments(source)), None)) is None:
            return
        optimizer = _optimizer(first)
        for fragment, entries in taken.items():
            if optimizer.state_range(fragment) is not None:
                source.state[fragment.info.parameter] = entries
        optimizer.adopt_loaded_state()


def _share_of(source: Optimizer) -> int | None:
    """A number for the elements that this rank has the state of. None if it has all."""
    fragments = list(filter(None, _fragments(source)))
    if all(each.bucket.plan.sharding.optimizer_shards == 1 for each in fragments):
        return None
    ranges = (_optimizer(each).state_range(each) or slice(0, 0) for each in fragments)
    return hash(tuple((each.start, each.stop) for each in ranges))


def _fragments(source: Optimizer) -> list[Fragment | None]:
    """One for each listed parameter, if it is trained with this optimizer."""
    listed = (lookup_trained(p) for group in source.param_groups for p in group["params"])
    return [each if each and _optimizer(each).source is source else None for each in listed]


def _optimizer(fragment: Fragment) -> ShardOptimizer:
    assert fragment.bucket.model is not None and fragment.bucket.model.optimizer is not None
    return fragment.bucket.model.optimizer
