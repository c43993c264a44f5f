"""The batch sizes: total = micro-batch x accumulation steps x data-parallel ranks."""

from contextlib import suppress
from typing import NamedTuple

from zerocore.config.root import Config
from zerocore.errors import ConfigError


class BatchSizes(NamedTuple):
    total: int
    micro: int
    accumulation_steps: int


def resolve_batch_sizes(
    config: Config, data_parallel_size: int, tensor_size: int = 1
) -> BatchSizes:
    """Fill in whichever of the three sizes the config leaves out, and check that they agree.

    DeepSpeed's `train_batch_size`, and so Trainer's, counts each of `tensor_size` ranks that have
    the same samples. A config is read that way where it can be.
    """
    if tensor_size > 1:
        with suppress(ConfigError):
            sizes = resolve_batch_sizes(config, data_parallel_size * tensor_size)
            return sizes._replace(total=sizes.total // tensor_size)
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    if total is None:
        if micro is None:
            raise ConfigError(
                "The config needs train_micro_batch_size_per_gpu or train_batch_size. Both are "
                'missing or still "auto", and neither has a default. Set one to a number.'
            )
        return BatchSizes(micro * (steps or 1) * data_parallel_size, micro, steps or 1)

    factors = {
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": steps,
        "data-parallel ranks": data_parallel_size,
    }
    given = " x ".join(f"{name} ({size})" for name, size in factors.items() if size)
    product = (micro or 1) * (steps or 1) * data_parallel_size
    if micro and steps and total != product:
        raise ConfigError(
            f"train_batch_size is {total}, but {given} is {product}. "
            f"Set it to {product}, or leave one of the three keys out."
        )
    if total % product:
        raise ConfigError(
            f"train_batch_size is {total}, which is not a multiple of {given}. "
            f"Use a multiple of {product}, such as {total - total % product + product}."
        )
    if micro is None:
        return BatchSizes(total, total // product, steps or 1)
    return BatchSizes(total, micro, steps or total // product)
