"""Where `deepspeed.comm` is more than `torch.distributed`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.comm import world
from zerocore.comm.environment import discover_rank_environment
from zerocore.comm.traffic import traffic
from zerocore.config import load_config
from zerocore.errors import ConfigError
from zerocore.torch_internals import all_gather_single, reduce_scatter_single, tree_leaves


def _collective(name: str, function: Any = None, **renamed: str) -> Callable[..., Any]:
    """torch's, with DeepSpeed's names for its arguments, and counted for `comms_logger`."""

    def call(
        *args: Any, prof: bool = False, log_name: str = name, debug: Any = None, **kwargs: Any
    ) -> Any:
        tally = None
        if traffic.settings.enabled and not torch.compiler.is_compiling():
            sizes = (_size(value) for value in (*args, *kwargs.values()))
            tally = traffic.count(log_name, max(sizes, default=0), is_chosen=prof)
        kwargs = {renamed.get(key, key): value for key, value in kwargs.items()}
        with traffic.timing(tally) if tally else nullcontext():
            return (function or getattr(dist, name))(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    return call


def _size(argument: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(argument) if isinstance(each, torch.Tensor))


all_gather = _collective("all_gather")
all_gather_into_tensor = allgather_fn = _collective(
    "all_gather_into_tensor", all_gather_single, tensor="input_tensor"
)
all_gather_object = _collective("all_gather_object")
all_reduce = inference_all_reduce = _collective("all_reduce")
all_to_all = _collective("all_to_all")
all_to_all_single = _collective("all_to_all_single", tensor="input")
barrier = _collective("barrier")
broadcast = _collective("broadcast")
broadcast_object_list = _collective("broadcast_object_list")
gather = _collective("gather")
recv = _collective("recv")
reduce = _collective("reduce")
reduce_scatter = _collective("reduce_scatter")
reduce_scatter_tensor = reduce_scatter_fn = _collective(
    "reduce_scatter_tensor", reduce_scatter_single, output_tensor="output", tensor="input"
)
scatter = _collective("scatter")
send = _collective("send")


def init_distributed(*args: Any, **kwargs: Any) -> None:
    """zerocore's. The 8th argument is `config` in older releases, and `rank` in the newest."""
    if len(args) > 7 and isinstance(args[7], int):
        args = (*args[:7], None, *args[7:])
    world.init_distributed(*args, **kwargs)


def mpi_discovery(distributed_port: int = 29500, verbose: bool = True) -> None:
    """Set RANK and its companions from the variables of mpirun or srun."""
    if not discover_rank_environment(distributed_port, True):
        raise ConfigError("mpi_discovery found no ranks. Start the script with mpirun or srun.")


def get_global_rank(group: Any = None, group_rank: int = 0) -> int:
    return group_rank if group is None else dist.get_global_rank(group, group_rank)


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def has_flat_collectives() -> bool:
    """Every torch that zerocore runs on has both."""
    return True


def initialize_mesh_device(mesh_shape: tuple[int, ...], mesh_dim_names: tuple[str, ...]) -> Any:
    kind = get_accelerator().device().type
    return dist.init_device_mesh(kind, mesh_shape, mesh_dim_names=mesh_dim_names)


def configure(
    deepspeed_config: Any = None,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: list[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> None:
    """Set `comms_logger` from a DeepSpeedConfig, which the later arguments override."""
    settings = traffic.settings if deepspeed_config is None else deepspeed_config.comms_logger
    given = {"enabled": enabled, "prof_all": prof_all, "prof_ops": prof_ops, "verbose": verbose}
    keys = settings.model_dump() | {key: value for key, value in given.items() if value is not None}
    traffic.settings = load_config({"comms_logger": keys}).comms_logger


def reset_log() -> None:
    traffic.reset()
