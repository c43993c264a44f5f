"""Counting the engine's calls to the backend, since a single rank could pass without any."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.gpu_check.findings import Finding, Job
from zerocore import get_accelerator
from zerocore.comm import collectives
from zerocore.comm.communicators import get_communicators

Run = Callable[[Job], Iterator[Finding]]

_CALLS = {
    "all-gathers": (collectives, "all_gather_single"),
    "reduce-scatters": (collectives, "reduce_scatter_single"),
    "broadcasts": (dist, "broadcast"),
}


@contextmanager
def backend_calls() -> Iterator[Counter[str]]:
    """Fails unless the block plays rounds, and makes each kind of call on the device's backend."""
    accelerator, channel = get_accelerator(), get_communicators().world.channel
    expected = accelerator.communication_backend_name(), accelerator.device()
    counts, rounds_before = Counter(dict.fromkeys(_CALLS, 0)), channel.rounds

    def count(kind: str, call: Callable, tensor: torch.Tensor, *others: Any, **named: Any) -> Any:
        group = named.get("group")
        is_ours = group is not None and group.group_desc == "zerocore"
        counts[kind] += is_ours and (dist.get_backend(group), tensor.device) == expected
        return call(tensor, *others, **named)

    with ExitStack() as patches:
        for kind, (module, name) in _CALLS.items():
            counting = partial(count, kind, getattr(module, name))
            patches.enter_context(mock.patch.object(module, name, counting))
        yield counts
    counts["host rounds"] = channel.rounds - rounds_before
    assert all(counts.values()), f"The engine went around the backend: {describe(counts)}"


def describe(counts: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    return f"{get_accelerator().communication_backend_name()}: {listed}"


def counted(run: Run) -> Run:
    """The same check, which passes only if it has reached the backend."""
    return partial(_run_counted, run)


def _run_counted(run: Run, job: Job) -> Iterator[Finding]:
    with backend_calls() as counts:
        findings = list(run(job))
    for finding in findings:
        yield finding._replace(detail=f"{finding.detail}; {describe(counts)}")
