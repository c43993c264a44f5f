"""`utils.groups`: the mesh of the latest `initialize`, and the script's process groups for it.

Before any, all ranks are data-parallel.
"""

from typing import Any

import torch.distributed as dist

from zerocore.errors import UsageError
from zerocore.parallel.mesh import Dimension, Mesh, script_group

_latest: tuple[Mesh, Any] | None = None


def note_mesh(mesh: Mesh, mpu: Any) -> None:
    """Answer for this mesh from now on."""
    global _latest
    _latest = mesh, mpu


def _mesh() -> Mesh:
    if not dist.is_initialized():
        raise UsageError("There are no ranks yet. Call deepspeed.init_distributed() first.")
    return _latest[0] if _latest else Mesh.data_parallel(dist.get_world_size(), dist.get_rank())


def _mpu() -> Any:
    return _latest and _latest[1]


def _group(dimension: Dimension) -> Any:
    if (group := script_group(_mpu(), dimension)) is None and dimension != "batch":
        raise UsageError(
            f"This job has no {dimension}-parallel group. Pass `initialize` an mpu that has one, "
            "or ask for the group only where its world size is above 1."
        )
    return group


def get_data_parallel_group() -> Any:
    return _group("batch")


def get_data_parallel_world_size() -> int:
    return len(_mesh().batch)


def get_data_parallel_rank() -> int:
    mesh = _mesh()
    return mesh.batch.index(mesh.rank)


def get_shard_group() -> Any:
    return _group("shard")


def get_shard_world_size() -> int:
    return len(_mesh().shard)


def get_shard_rank() -> int:
    mesh = _mesh()
    return mesh.shard.index(mesh.rank)


def get_sequence_parallel_group() -> Any:
    return _group("sequence")


def get_sequence_parallel_world_size() -> int:
    return _mesh().sequence_parallel_size


def get_sequence_parallel_rank() -> int:
    return dist.get_rank(_group("sequence")) if get_sequence_parallel_world_size() > 1 else 0


def get_model_parallel_group() -> Any:
    return _group("model")


def get_model_parallel_world_size() -> int:
    return len(_mesh().model)


def get_model_parallel_rank() -> int:
    mesh = _mesh()
    return mesh.model.index(mesh.rank)


def get_tensor_model_parallel_group() -> Any:
    return _group("tensor")


def get_tensor_model_parallel_world_size() -> int:
    return _mesh().tensor_parallel_size


def get_tensor_model_parallel_rank() -> int:
    return dist.get_rank(_group("tensor")) if get_tensor_model_parallel_world_size() > 1 else 0


def __getattr__(name: str) -> Any:
    if name == "mpu":
        return _mpu()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
