"""`initialize`, and the command-line flags that go with it."""

import argparse
from typing import Any

from torch import nn

from zerocore.comm.world import init_distributed
from zerocore.config import load_config, read_config
from zerocore.data import DataLoader
from zerocore.engine.engine import Engine
from zerocore.engine.report.summary import describe
from zerocore.errors import ConfigError, UnsupportedError
from zerocore.log import logger
from zerocore.optim.interface import EngineOptimizer
from zerocore.zero.construction import end_construction


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[Engine, EngineOptimizer | None, DataLoader | None, Any]:
    """Shard `model` and return (engine, optimizer, data loader, scheduler). All ranks call it.

    `config` is a dict or a path; it may also come as `args.deepspeed_config`. `optimizer` and
    `lr_scheduler`, objects or factories, override the config's sections. Without any optimizer the
    engine only evaluates.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"initialize needs model=<a torch.nn.Module>, but got {type(model).__name__}. "
            "Its first positional argument is `args`, so pass the model by keyword."
        )
    if mesh_param is not None:
        raise UnsupportedError("Sequence parallelism (mesh_param) is not supported. Leave it out.")
    if isinstance(model, Engine):
        model = model.module
    source = _config_source(args, config_params if config is None else config)
    settings = load_config(source)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)

    end_construction()
    engine = Engine(
        model,
        settings,
        read_config(source),
        optimizer,
        model_parameters,
        lr_scheduler,
        mpu,
        training_data,
        collate_fn,
    )
    if engine.global_rank == 0:
        for line in describe(engine):
            logger.info(line)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--deepspeed` and `--deepspeed_config` to the script's parser."""
    group = parser.add_argument_group("zerocore")
    group.add_argument("--deepspeed", action="store_true", help="a switch for the script to read")
    group.add_argument("--deepspeed_config", "--zerocore_config", help="the JSON config file")
    return parser


def _config_source(args: Any, config: Any) -> Any:
    from_args = getattr(args, "deepspeed_config", None)
    if config is not None and from_args is not None:
        raise ConfigError("Both `config` and `args.deepspeed_config` are given. Pass only one.")
    if config is None and from_args is None:
        raise ConfigError("There is no config. Pass config=<a dict or a path> to initialize.")
    return from_args if config is None else config
