"""The engine's names."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zerocore.compat.config import DeepSpeedConfig
from zerocore.compat.monitor import EngineMonitor
from zerocore.compat.refused import DataEfficiency
from zerocore.engine.engine import Engine
from zerocore.parallel.mesh import script_group
from zerocore.step.loss_scale import autocast_dtype
from zerocore.zero.plan import weight_dtype

# Methods that return one key. A hint that the config leaves out is None.
_KEYS = {
    "dataloader_drop_last": "dataloader_drop_last",
    "flops_profiler_enabled": "flops_profiler.enabled",
    "fp16_auto_cast": "fp16.auto_cast",
    "load_universal_checkpoint": "checkpoint.load_universal",
    "log_level": "log_level",
    "managed_gradient_accumulation": "managed_gradient_accumulation",
    "memory_breakdown": "memory_breakdown",
    "torch_autocast_enabled": "torch_autocast.enabled",
    "use_node_local_storage": "checkpoint.use_node_local_storage",
    "zero_allow_untested_optimizer": "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer": "zero_force_ds_cpu_optimizer",
}
_PROFILER_KEYS = (
    "detailed", "module_depth", "output_file", "profile_step", "recompute_fwd_factor",
    "top_modules",
)  # fmt: skip
_ZERO_KEYS = (
    "allgather_bucket_size", "allgather_partitions", "compute_grad_norm", "contiguous_gradients",
    "elastic_checkpoint", "ignore_unused_parameters", "legacy_stage1", "load_from_fp32_weights",
    "log_trace_cache_warnings", "overlap_comm", "parameter_alignment", "reduce_bucket_size",
    "reduce_scatter", "round_robin_gradients", "stage3_allgather_sequential",
    "stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_model_persistence_threshold",
    "stage3_module_granularity_threshold", "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size", "sub_group_size", "zero_hpz_partition_size",
    "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zero_quantized_weights",
)  # fmt: skip
_KEYS |= {f"flops_profiler_{key}": f"flops_profiler.{key}" for key in _PROFILER_KEYS}
_KEYS |= {
    f"zero_{key.removeprefix('stage3_').removeprefix('zero_')}": f"zero_optimization.{key}"
    for key in _ZERO_KEYS
}


def _getter(path: str) -> Callable[[Engine], Any]:
    return lambda engine: operator.attrgetter(path)(engine.settings)


GETTERS = {name: _getter(path) for name, path in _KEYS.items()}


class EngineNames(Engine):
    pipeline_parallelism = has_moe_layers = False  # `initialize` takes no such model.

    _config = property(DeepSpeedConfig.of_engine)
    monitor = property(lambda self: EngineMonitor(self.settings, self._reporter))
    tput_timer = property(lambda self: self._reporter.throughput)
    seq_data_parallel_group = property(lambda self: script_group(self.mpu, "shard"))

    # Weights and gradients

    @functools.cached_property
    def param_names(self) -> dict[torch.Tensor, str]:
        return {parameter: name for name, parameter in self.module.named_parameters()}

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The model's `state_dict`, if need be without the parameters that need no gradient."""
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self,
        checkpoint: dict[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
    ) -> None:
        """Load `checkpoint["module"]` on all ranks. Stage 3 needs no gathering for that."""
        if custom_load_fn is None:
            self.module.load_state_dict(checkpoint["module"], strict=strict)
        else:
            custom_load_fn(src=checkpoint["module"], dst=self.module)

    def save_fp16_model(self, save_dir: Any, save_filename: str = "pytorch_model.bin") -> bool:
        return self.save_16bit_model(save_dir, save_filename)

    @property
    def enable_backward_allreduce(self) -> bool:
        """If false, stages 0 and 1 leave reducing to `allreduce_gradients`, or else to `step`."""
        return self.train_state.accumulation.reduces_at_boundary

    @enable_backward_allreduce.setter
    def enable_backward_allreduce(self, reduces: bool) -> None:
        self.train_state.accumulation.reduces_at_boundary = bool(reduces)

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Reduce what the ranks have added up locally. All ranks call it."""
        self._check_trains("allreduce_gradients")
        self._sharded.reduce_gradients("allreduce_gradients")

    # Timings

    def get_wall_clock_timers(self) -> dict[str, float]:
        """Milliseconds for each update since the last call. It needs `wall_clock_breakdown`."""
        if not (phases := self._reporter.recent_phases()):
            return {}
        inner, reducing = phases["backward"], phases["communication"]
        passes = {"fwd": phases["forward"], "bwd": inner + reducing}
        passes |= {"bwd_inner": inner, "bwd_allreduce": reducing}
        steps = self.gradient_accumulation_steps()
        micro = {f"{name}_microstep": time / steps for name, time in passes.items()}
        return passes | micro | dict.fromkeys(["step", "step_microstep"], phases["optimizer"])

    # This rank's place

    def get_data_parallel_rank(self) -> int:
        return self.train_state.mesh.batch.index(self.global_rank)

    def get_model_parallel_rank(self) -> int:
        return self.train_state.mesh.model.index(self.global_rank)

    def get_tensor_parallel_rank(self) -> int:
        is_split = self.train_state.mesh.tensor_parallel_size > 1
        return dist.get_rank(script_group(self.mpu, "tensor")) if is_split else 0

    def get_sequence_parallel_group(self) -> Any:
        return script_group(self.mpu, "sequence")

    # Settings

    def optimizer_params(self) -> dict[str, Any] | None:
        return self._config.optimizer_params

    def scheduler_name(self) -> str | None:
        return self._config.scheduler_name

    def scheduler_params(self) -> dict[str, Any] | None:
        return self._config.scheduler_params

    def get_type(self) -> list[Any]:
        """Each parameter group's "type", which only some optimizers set."""
        return [group.get("type", 0.0) for group in self._sharded.param_groups]

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of the sum of their gradients."""
        summed = self.settings.data_types.grad_accum_dtype or "float32"
        return weight_dtype(self.settings) or torch.float32, getattr(torch, summed)

    @property
    def communication_data_type(self) -> torch.dtype:
        name = self.settings.communication_data_type
        return getattr(torch, name) if name else self.get_data_types()[0]

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return autocast_dtype(self.settings)

    def initial_dynamic_scale(self) -> int:
        return 2**self.settings.fp16.initial_scale_power

    def autotp_size(self) -> int:
        return self.config.get("tensor_parallel", {}).get("autotp_size", 0)

    def curriculum_learning_enabled(self) -> bool:
        return self.settings.curriculum_learning

    def set_data_post_process_func(self, post_process_func: Any) -> None:
        """DeepSpeed calls it only under curriculum learning."""
        DataEfficiency()
