"""Start a job's ranks again after a failure."""

import dataclasses
import time
from collections.abc import Callable

from zerocore.launcher.failure import Failure
from zerocore.launcher.job import Job
from zerocore.launcher.supervisor import Supervisor
from zerocore.log import logger


def run_with_restarts(
    job: Job, attempt: Callable[[Job], Failure | None], is_silent: bool = False
) -> Failure | None:
    """Call `attempt` until it succeeds or may not be repeated, and return its last outcome."""
    while (failure := attempt(job)) and not failure.is_final and job.restarts < job.max_restarts:
        if Supervisor.release_signals():
            break
        job = dataclasses.replace(job, restarts=job.restarts + 1)
        # A node that was cut off is only now stopping its ranks, which hold its devices.
        pause = job.grace_period if failure.is_node_lost else 0
        if not is_silent:
            when, count = f" in {pause:g} s" * bool(pause), f"{job.restarts} of {job.max_restarts}"
            logger.error(
                "%s\nStarting the ranks again%s: restart %s.", failure.summary, when, count
            )
        time.sleep(pause)
    return failure
