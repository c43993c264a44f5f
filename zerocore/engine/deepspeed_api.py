"""The engine's accessors for its settings, under the names that DeepSpeed scripts use."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.world import get_local_rank
from zerocore.config import BatchSizes, Config
from zerocore.errors import ConfigError
from zerocore.optim.engine_optimizer import EngineOptimizer
from zerocore.parallel.mesh import script_group
from zerocore.train_state import TrainState


def _field(name: str) -> Any:
    """An attribute of the engine that is one of its TrainState's."""
    return property(
        lambda engine: getattr(engine.train_state, name),
        lambda engine, value: setattr(engine.train_state, name, value),
    )


class DeepSpeedApi(nn.Module):
    """The getters and setters of `Engine`. They keep nothing of their own."""

    train_state: TrainState
    optimizer: EngineOptimizer | None
    mpu: Any

    global_steps = _field("global_steps")
    global_samples = _field("global_samples")
    skipped_steps = _field("skipped_steps")
    lr_scheduler = _field("lr_scheduler")
    training_dataloader = _field("loader")

    @property
    def settings(self) -> Config:
        """The checked form of `config`."""
        return self.train_state.config

    @property
    def device(self) -> torch.device:
        return get_accelerator().device()

    @property
    def global_rank(self) -> int:
        return self.train_state.mesh.rank

    @property
    def local_rank(self) -> int:
        return get_local_rank()

    @property
    def world_size(self) -> int:
        return dist.get_world_size()

    @property
    def dp_world_size(self) -> int:
        return len(self.train_state.mesh.batch)

    @property
    def seq_dp_world_size(self) -> int:
        return len(self.train_state.mesh.shard)

    @property
    def sequence_parallel_size(self) -> int:
        return self.train_state.mesh.sequence_parallel_size

    @property
    def mp_world_size(self) -> int:
        return len(self.train_state.mesh.model)

    @property
    def micro_steps(self) -> int:
        return self.train_state.accumulation.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        accumulation = self.train_state.accumulation
        accumulation.resume(count, count % accumulation.steps)

    @property
    def basic_optimizer(self) -> Any:
        """The script's own optimizer, or the one that the config describes."""
        return self.optimizer and self.optimizer.optimizer

    @property
    def data_parallel_group(self) -> Any:
        return script_group(self.mpu, "batch")

    def get_batch_info(self) -> tuple[int, int, int]:
        sizes = self.train_state.batch_sizes
        return sizes.total, sizes.micro, sizes.accumulation_steps

    def train_batch_size(self) -> int:
        return self.train_state.batch_sizes.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self.train_state.batch_sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self.train_state.batch_sizes.accumulation_steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the global batch by changing the number of micro-batches, between windows."""
        micro = self.train_state.batch_sizes.micro
        steps, remainder = divmod(train_batch_size, micro * self.dp_world_size)
        if remainder or steps < 1:
            raise ConfigError(
                f"A batch of {train_batch_size} cannot be made of micro-batches of {micro} on "
                f"{self.dp_world_size} ranks. Use a multiple of {micro * self.dp_world_size}."
            )
        self.train_state.batch_sizes = BatchSizes(train_batch_size, micro, steps)
        self.train_state.accumulation.resize(steps)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Record another micro-batch size. The number of micro-batches stays."""
        if micro_batch_size < 1:
            raise ConfigError(f"The micro-batch size is {micro_batch_size}. Use 1 or more.")
        steps = self.train_state.batch_sizes.accumulation_steps
        total = micro_batch_size * steps * self.dp_world_size
        self.train_state.batch_sizes = BatchSizes(total, micro_batch_size, steps)

    def get_lr(self) -> list[float]:
        """Each parameter group's learning rate."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("lr", 0.0) for group in groups]

    def get_mom(self) -> list[Any]:
        """Each parameter group's betas, or its momentum."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum")) for group in groups]

    def optimizer_name(self) -> str | None:
        return self.settings.optimizer.type.lower() if self.settings.optimizer else None

    def loss_scale(self) -> float:
        return self.settings.fp16.loss_scale

    def zero_cpu_offload(self) -> bool:
        return self.settings.zero_optimization.offload_optimizer.device == "cpu"

    def zero_offload_optimizer(self) -> Any:
        section = self.settings.zero_optimization.offload_optimizer
        return None if section.device == "none" else section

    def zero_offload_param(self) -> Any:
        section = self.settings.zero_optimization.offload_param
        return None if section.device == "none" else section

    def gradient_clipping(self) -> float:
        return self.settings.gradient_clipping

    def steps_per_print(self) -> int | None:
        return self.settings.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self.settings.wall_clock_breakdown

    def fp16_enabled(self) -> bool:
        return self.settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self.settings.bf16.enabled

    def dynamic_loss_scale(self) -> bool:
        return self.settings.fp16.loss_scale == 0

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_stage(self) -> int:
        return self.settings.zero_optimization.stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self.settings.zero_optimization.stage3_gather_16bit_weights_on_model_save
