"""What Hugging Face's Trainer needs beyond the engine, under sequence parallelism."""

import sys
from collections.abc import Callable
from typing import Any

from zerocore.engine.engine import Engine
from zerocore.errors import ConfigError
from zerocore.parallel.sequence.loader import UlyssesSPDataLoaderAdapter
from zerocore.wrapping import wrap_once


def serve_sequence_parallel_trainer(engine: Engine) -> None:
    """Let it resume in the middle of an epoch, and keep it from scaling the loss."""
    if engine.sequence_parallel_size == 1 or "transformers.trainer" not in sys.modules:
        return
    from zerocore.compat import version

    if engine.zero_optimization_stage() == 3 and (version.major, version.minor, version.patch) < (
        0,
        20,
        2,
    ):
        raise ConfigError(
            f"For DeepSpeed {version.version} Trainer multiplies a sequence-parallel loss at stage "
            "3, which would make the gradient too large. Unset ZEROCORE_DEEPSPEED_VERSION."
        )
    wrap_once(sys.modules["transformers.trainer"], "skip_first_batches", _skip_first_batches)


def _skip_first_batches(usual: Callable[..., Any], loader: Any, num_batches: int = 0) -> Any:
    if not isinstance(loader, UlyssesSPDataLoaderAdapter):
        return usual(loader, num_batches)
    loader.skip(num_batches)
    return loader
