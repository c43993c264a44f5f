"""`comm.log_summary`: the table of what `comms_logger` has counted."""

from collections import defaultdict
from typing import Any

import torch.distributed as dist

from zerocore.comm.communicators import get_communicators
from zerocore.comm.control import Control
from zerocore.comm.traffic import traffic
from zerocore.log import warn_once


def log_summary(show_straggler: bool = False, return_dict: bool = False) -> dict[str, Any] | None:
    """Print the first rank's collectives by kind and size. `return_dict` gives each its own.

    With `show_straggler` all ranks must call it. It adds the time beyond that of the rank which
    was held up least, and so was last to come.
    """
    tallies, rank = traffic.read(), dist.get_rank()
    if not (tallies or traffic.settings.enabled) and rank == 0:
        warn_once(
            'No collectives were counted. Add "comms_logger": {"enabled": true} to the config.'
        )
    least = {key: tally.milliseconds for key, tally in tallies.items()}
    if show_straggler:
        control = Control("log_summary", [get_communicators().world])
        for theirs in control.all_gather_object(
            [(*key, time) for key, time in least.items()]
        ).values():
            for name, size, time in theirs:
                least[name, size] = min(time, least.get((name, size), time))

    summary: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    heading = f"{'collective':<24}{'bytes':>16}{'count':>9}{'total ms':>12}{'mean ms':>10}"
    lines = [heading + f"{'straggler ms':>14}" * show_straggler]
    for (name, size), tally in tallies.items():
        count, total = tally.count, tally.milliseconds
        row = {"count": count, "total_latency_ms": total, "avg_latency_ms": total / count}
        summary[name][size] = row | {"msg_size_bytes": size}
        lines.append(f"{name:<24}{size:>16,}{count:>9}{total:>12.2f}{total / count:>10.2f}")
        if show_straggler:
            summary[name][size]["total_straggler_ms"] = beyond = total - least[name, size]
            lines[-1] += f"{beyond:>14.2f}"
    if rank == 0:
        print("\n".join(lines), flush=True)
    metadata = {"world_size": dist.get_world_size(), "rank": rank}
    return {"summary": dict(summary), "metadata": metadata} if return_dict else None
