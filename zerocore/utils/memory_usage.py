"""A line in the log on how much memory is in use."""

import gc

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.host import total_memory
from zerocore.log import is_first_rank, logger
from zerocore.memory.breakdown import show_size


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, log the first rank's memory use and start measuring a new peak.

    Without it nothing happens, as in DeepSpeed, whose scripts leave these calls in their loops.
    """
    if not force or not is_first_rank():
        return
    gc.collect()
    accelerator = get_accelerator()
    logger.info(
        f"{message}: {show_size(accelerator.memory_allocated())} allocated on the device "
        f"(peak {show_size(accelerator.max_memory_allocated())}), "
        f"{show_size(accelerator.memory_reserved())} reserved "
        f"(peak {show_size(accelerator.max_memory_reserved())}); the host has "
        f"{show_size(accelerator.available_host_memory())} of {show_size(total_memory())} free"
    )
    accelerator.reset_peak_memory_stats()
