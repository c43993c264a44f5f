"""Trainer with `--torch_compile`."""

import os
from unittest import mock

import torch

from tests.compat.clients import common
from tests.compat.clients.trainer import trainer_for


@common.script()
def train(folder, config, regions=False, **changes):
    """The run's results, and how many graphs it compiled."""
    torch.compiler.reset()
    stats = torch._dynamo.utils.counters["stats"]
    before = stats["unique_graphs"]
    if config:
        changes |= {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    with mock.patch.dict(os.environ, ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION=str(regions)):
        trainer = trainer_for(folder, config, **changes)
        trainer.train()
    result = common.logged(trainer, "loss", "grad_norm")
    return result | {"weights": common.weights_of(trainer.model)}, stats["unique_graphs"] - before
