"""ZenFlow."""

from collections.abc import Callable

import torch

from zerocore.config.zero import ZenFlowConfig
from zerocore.errors import UnsupportedError
from zerocore.optim.adam import ShardAdam
from zerocore.zero.model import ShardedModel


class ZenFlow(ShardAdam):
    def __init__(
        self,
        source: torch.optim.Optimizer,
        model: ShardedModel,
        config: ZenFlowConfig,
        steps_per_epoch: Callable[[], int | None],
    ) -> None:
        raise UnsupportedError("ZenFlow is not supported in this version.")
