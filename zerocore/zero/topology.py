"""Which ranks train together: the data-parallel group, and the caller's model-parallel one."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from zerocore.comm.coordinator import Coordinator
from zerocore.comm.fabric import get_fabric
from zerocore.comm.world import ranks_of
from zerocore.errors import ConfigError
from zerocore.zero.registry import Entry

_MODEL_GROUP_GETTERS = (
    "get_model_parallel_group",
    "get_tensor_model_parallel_group",
    "get_slice_parallel_group",
)


@dataclass(frozen=True)
class Topology:
    """This rank's place in the job."""

    data_parallel: Coordinator
    model_parallel: Coordinator
    tensor_parallel_size: int  # How many model-parallel ranks hold each unsplit parameter.

    @classmethod
    def from_mpu(cls, mpu: Any = None) -> "Topology":
        """Read a Megatron-style model-parallel unit; without one all ranks are data-parallel."""
        fabric = get_fabric()
        data_ranks, model_ranks = ranks_of(None), (dist.get_rank(),)
        if mpu is not None:
            if not hasattr(mpu, "get_data_parallel_group"):
                raise ConfigError("mpu has no get_data_parallel_group(). Add it, or pass no mpu.")
            data_ranks = ranks_of(mpu.get_data_parallel_group())
            if getter := next((name for name in _MODEL_GROUP_GETTERS if hasattr(mpu, name)), None):
                model_ranks = ranks_of(getattr(mpu, getter)())  # type: ignore[assignment]
        get_size = getattr(mpu, "get_tensor_model_parallel_world_size", lambda: len(model_ranks))
        coordinators = fabric.coordinators([data_ranks, model_ranks])
        return cls(coordinators[data_ranks], coordinators[model_ranks], get_size())

    @property
    def rank(self) -> int:
        """This process's global rank."""
        return self.data_parallel.rank

    def model_parallel_copies(self, entry: Entry) -> int:
        """How many ranks of the model-parallel group hold this same parameter."""
        marks = ("tensor_model_parallel", "model_parallel")
        is_split = any(getattr(entry.parameter, mark, False) for mark in marks)
        return 1 if is_split or entry.is_local else self.tensor_parallel_size

    def gather_everywhere(self, call: str, payload: Any) -> dict[int, Any]:
        """The payload of each rank that holds a part of this model, in the order of ranks."""
        rows = self.model_parallel.meet(call, self.data_parallel.meet(call, payload))
        return dict(sorted(item for row in rows.values() for item in row.items()))
