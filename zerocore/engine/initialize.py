"""`initialize`, and the command-line flags that go with it."""

import argparse
from collections.abc import Sized
from typing import Any

from torch import nn

from zerocore.comm.world import init_distributed
from zerocore.config import load_config, read_config, resolve_batch_sizes
from zerocore.data import DataLoader
from zerocore.engine.engine import Engine, make_loader
from zerocore.engine.report.summary import describe
from zerocore.errors import ConfigError
from zerocore.log import logger
from zerocore.optim.building import OptimizerFactory, choose_optimizer, choose_scheduler
from zerocore.optim.engine_optimizer import EngineOptimizer
from zerocore.parallel.grid import Grid, choose_mpu
from zerocore.parallel.mesh import Mesh, world_control
from zerocore.step.loss_scale import LossScaler
from zerocore.step.skips import SkipWatch
from zerocore.train_state import TrainState
from zerocore.zero.agreement import check_same_config
from zerocore.zero.grads.accumulation import Accumulation
from zerocore.zero.model import ShardedModel
from zerocore.zero.stage3.init import end_construction
from zerocore.zero.tensor_parallel import split_model, tensor_parallel_size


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
    if isinstance(model, Engine):
        model = model.module
    source = _config_source(args, config_params if config is None else config)
    settings = load_config(source)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)

    end_construction()
    control = world_control("initialize")
    check_same_config(control, settings)
    tensor_size = control.run(lambda: tensor_parallel_size(model, settings))
    counted = tensor_size if mpu is None or isinstance(mpu, Grid) else 1
    mpu = choose_mpu(mpu, mesh_param, settings, tensor_size)
    mesh = Mesh.from_mpu(mpu, splits_layers=tensor_size > 1)
    sizes = control.run(lambda: resolve_batch_sizes(settings, len(mesh.batch), counted))
    if isinstance(mpu, Grid) and (prepare := mpu.prepare) is not None:
        control.run(lambda: prepare(model))
    accumulation = Accumulation(sizes.accumulation_steps, settings.managed_gradient_accumulation)
    loader = None
    if training_data is not None:
        loader = make_loader(
            training_data,
            sizes.micro,
            settings,
            mesh,
            shuffle=True,
            collate_fn=collate_fn,
            steps_taken=lambda: accumulation.micro_steps,
        )

    def steps_per_epoch() -> int | None:
        if loader is None or not isinstance(loader.dataset, Sized):
            return None
        return max(1, len(loader) // accumulation.steps)

    chosen = control.run(lambda: choose_optimizer(optimizer, model, model_parameters, settings))
    if mesh.splits_layers:
        split_model(model, chosen, mesh, mpu, settings)
    scheduler = control.run(lambda: choose_scheduler(lr_scheduler, chosen, settings))
    factory = OptimizerFactory(chosen, settings, steps_per_epoch) if chosen else None
    scaler = LossScaler.from_config(settings)
    skip_watch = SkipWatch(
        scaler,
        settings.max_consecutive_skips,
        stop_at_minimum_scale=settings.zero_optimization.stage > 0,
    )
    sharded = ShardedModel(model, settings, mesh, factory, accumulation, scaler)
    run = TrainState(sharded, sizes, accumulation, scaler, skip_watch, scheduler, loader)
    engine = Engine(run, read_config(source), mpu)
    if mesh.rank == 0:
        for line in describe(run, engine.recomputation.summary):
            logger.info(line)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add `--deepspeed` and `--deepspeed_config` to the script's parser."""
    group = parser.add_argument_group("zerocore")
    group.add_argument("--deepspeed", action="store_true", help="a switch for the script to read")
    group.add_argument("--deepspeed_config", "--zerocore_config", help="the JSON config file")
    group.add_argument("--deepscale", action="store_true", help=argparse.SUPPRESS)  # Old spellings.
    group.add_argument("--deepscale_config", help=argparse.SUPPRESS)
    return parser


def _config_source(args: Any, config: Any) -> Any:
    from_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if config is not None and from_args is not None:
        raise ConfigError("Both `config` and `args.deepspeed_config` are given. Pass only one.")
    if config is None and from_args is None:
        raise ConfigError("There is no config. Pass config=<a dict or a path> to initialize.")
    return from_args if config is None else config
