"""Checking that all ranks built the same thing, and naming what differs."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from zerocore.comm.control import Control
from zerocore.comm.world import Ranks, ranks_of
from zerocore.config import Config
from zerocore.errors import RankMismatchError
from zerocore.zero.params import ParamInfo

#: Lines of text that must be equal, by the set of ranks that must agree on them.
Claims = Mapping[Ranks, Sequence[str]]

# Where a run is logged often has the rank or the time in it, and ranks may have their own disks.
_FREE_SECTIONS: dict[str, Any] = {
    **dict.fromkeys(
        ("tensorboard", "csv_monitor", "wandb", "flops_profiler", "comms_logger"), True
    ),
    "zero_optimization": {"offload_optimizer": {"nvme_path"}, "offload_param": {"nvme_path"}},
}


def check_same_config(control: Control, config: Config) -> None:
    """Raise on all ranks of the job unless their configs are equal."""
    lines = _flatten(config.model_dump(mode="json", exclude=_FREE_SECTIONS), "")
    _check(control, {ranks_of(None): lines}, "configs", "Give every rank the same config.")


def check_same_model(
    control: Control, infos: Sequence[ParamInfo], param_groups: Sequence[Mapping[str, Any]]
) -> None:
    """Raise on all ranks unless those that share a parameter describe it alike."""
    settings = [
        {
            key: value
            for key, value in sorted(group.items())
            if isinstance(value, int | float | tuple)
        }
        for group in param_groups
    ]
    claims: dict[Ranks, list[str]] = {}
    for info in infos:
        role = (
            "frozen" if info.group_index is None else f"trained with {settings[info.group_index]}"
        )
        tied = f", tied to {', '.join(info.aliases)}" if info.aliases else ""
        local = ", local" if info.placement.is_local else ""
        line = f"{info.name} of shape {list(info.shape)} ({info.dtype}{tied}{local}, {role})"
        claims.setdefault(info.placement.ranks, []).append(line)
    remedy = (
        "Build the same model and optimizer on every rank, or use zerocore.mark_local on the "
        "parameters that are meant to differ."
    )
    _check(control, claims, "models", remedy)


def _check(control: Control, claims: Claims, subject: str, remedy: str) -> None:
    digests = control.all_gather_object(
        {
            ranks: hashlib.sha256(repr(lines).encode()).hexdigest()
            for ranks, lines in claims.items()
        },
    )
    for ranks in sorted(set().union(*digests.values())):
        first = ranks[0]
        other = next((r for r in ranks if digests[r].get(ranks) != digests[first].get(ranks)), None)
        if other is None:
            continue
        mine = claims.get(ranks, []) if control.rank in (first, other) else None
        lines = control.all_gather_object(mine)
        pairs = zip_longest(lines[first], lines[other], fillvalue="nothing")
        here, there = next(pair for pair in pairs if pair[0] != pair[1])
        raise RankMismatchError(
            f"The ranks have different {subject}: rank {first} has {here} where rank {other} "
            f"has {there}. {remedy}"
        )


def _flatten(value: Any, path: str) -> list[str]:
    if not isinstance(value, dict) or not value:
        return [f"{path} = {value!r}"]
    prefix = f"{path}." if path else ""
    return [line for key in sorted(value) for line in _flatten(value[key], prefix + key)]
