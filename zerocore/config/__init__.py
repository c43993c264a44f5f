"""DeepSpeed's JSON config as frozen, typed models. Importing this does not import torch."""

from zerocore.config.batch import BatchSizes, resolve_batch_sizes
from zerocore.config.loading import load_config
from zerocore.config.reading import ConfigSource, read_config
from zerocore.config.root import Config

__all__ = [
    "BatchSizes",
    "Config",
    "ConfigSource",
    "load_config",
    "read_config",
    "resolve_batch_sizes",
]
