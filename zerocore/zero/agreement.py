"""Checking at the start that all ranks built the same thing, and naming what differs."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from zerocore.comm.coordinator import Coordinator
from zerocore.config import Config
from zerocore.errors import RankMismatchError
from zerocore.zero.registry import Entry

#: Lines of text that must be equal, by the set of ranks that must agree on them.
Claims = Mapping[tuple[int, ...], Sequence[str]]

# Where a run is logged often has the rank or the time in it.
_FREE_SECTIONS = {"tensorboard", "csv_monitor", "wandb"}


def check_same_config(coordinator: Coordinator, config: Config) -> None:
    """Raise on all ranks unless their configs are equal."""
    lines = _flatten(config.model_dump(mode="json", exclude=_FREE_SECTIONS), "")
    _check(coordinator, {coordinator.ranks: lines}, "configs", "Give every rank the same config.")


def check_same_model(
    coordinator: Coordinator, entries: Sequence[Entry], param_groups: Sequence[Mapping[str, Any]]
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
    claims: dict[tuple[int, ...], list[str]] = {}
    for entry in entries:
        role = (
            "frozen" if entry.group_index is None else f"trained with {settings[entry.group_index]}"
        )
        tied = f", tied to {', '.join(entry.aliases)}" if entry.aliases else ""
        local = ", local" if entry.is_local else ""
        line = f"{entry.name} of shape {list(entry.shape)} ({entry.dtype}{tied}{local}, {role})"
        claims.setdefault(entry.ranks, []).append(line)
    remedy = (
        "Build the same model and optimizer on every rank, or use zerocore.mark_local on the "
        "parameters that are meant to differ."
    )
    _check(coordinator, claims, "models", remedy)


def _check(coordinator: Coordinator, claims: Claims, subject: str, remedy: str) -> None:
    digests = coordinator.meet(
        "initialize",
        {ranks: hashlib.sha256(repr(lines).encode()).digest() for ranks, lines in claims.items()},
    )
    for ranks in sorted(set().union(*digests.values())):
        first = ranks[0]
        other = next((r for r in ranks if digests[r].get(ranks) != digests[first].get(ranks)), None)
        if other is None:
            continue
        mine = claims.get(ranks, []) if coordinator.rank in (first, other) else None
        lines = coordinator.meet("initialize", mine)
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
