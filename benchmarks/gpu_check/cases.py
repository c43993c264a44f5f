"""Running a check's many cases, so that one fault hides as few others as it can."""

import traceback
from collections.abc import Callable, Mapping

import torch.distributed as dist

_TRACEBACKS_SHOWN, _FAILURES_LISTED = 2, 25  # More would not fit the output that is kept.


def run_cases(cases: Mapping[str, Callable[[], None]]) -> None:
    """Run each, by its name. Several ranks stop at a failure, since they are then out of step."""
    failures: dict[str, Exception] = {}
    for name, case in cases.items():
        print(name, flush=True)  # The last line names a case that hangs.
        try:
            case()
        except Exception as error:
            if dist.get_world_size() > 1:
                raise
            failures[name] = error
    if not failures:
        return
    for name, error in list(failures.items())[:_TRACEBACKS_SHOWN]:
        print(f"\n{name}:\n{''.join(traceback.format_exception(error, limit=-6))}")
    lines = [f"{name}: {error!r:.60}" for name, error in failures.items()][:_FAILURES_LISTED]
    raise AssertionError("\n".join([f"{len(failures)} of {len(cases)} runs failed", *lines]))
