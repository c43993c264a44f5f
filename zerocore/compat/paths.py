"""Where each of DeepSpeed's paths leads. Anything that is not here is an error that says so."""


def _from(home: str, *names: str, **renamed: str) -> dict[str, str]:
    pairs = {name: name for name in names} | renamed
    return {theirs: f"zerocore.{home}:{ours}" for theirs, ours in pairs.items()}


def _estimators(stage: int) -> dict[str, str]:
    stem = f"estimate_zero{stage}_model_states_mem_needs"
    return _from("memory", stem, f"{stem}_all_cold", f"{stem}_all_live")


def _groups(prefix: str, dimension: str) -> dict[str, str]:
    parts = ("group", "rank", "world_size")
    return _from(
        "compat.groups", **{f"{prefix}_{each}": f"get_{dimension}_{each}" for each in parts}
    )


#: These have every name of one zerocore module.
MIRRORS = {
    "deepspeed.accelerator": "zerocore.accelerator",
    "deepspeed.accelerator.real_accelerator": "zerocore.accelerator",
    "deepspeed.checkpointing": "zerocore.checkpointing",
    "deepspeed.comm": "zerocore.comm",
    "deepspeed.comm.comm": "zerocore.comm",
    "deepspeed.dist": "zerocore.comm",
    "deepspeed.ops.op_builder": "zerocore.op_builder",
    "deepspeed.runtime.activation_checkpointing.checkpointing": "zerocore.checkpointing",
    "deepspeed.runtime.lr_schedules": "zerocore.compat.schedules",
    "deepspeed.runtime.zero": "zerocore.zero",
    "deepspeed.runtime.zero.partition_parameters": "zerocore.zero",
    "deepspeed.utils": "zerocore.utils",
    "deepspeed.utils.tensor_fragment": "zerocore.utils",
    "deepspeed.zero": "zerocore.zero",
    "deepspeed.zero.partition_parameters": "zerocore.zero",
}

_ENGINE = _from("engine.engine", DeepSpeedEngine="Engine")
_CONFIG = _from("compat.config", "DeepSpeedConfig") | _from(
    "errors", DeepSpeedConfigError="ConfigError"
)
_VERSION = _from(
    "compat.version", "version", __version_major__="major", __version_minor__="minor",
    __version_patch__="patch", __git_hash__="git_hash", __git_branch__="git_branch",
)  # fmt: skip
_LOADER = _from("data", DeepSpeedDataLoader="DataLoader")
_ON_DEVICE = _from("compat.on_device", "OnDevice")
_DOTTED_NAMES = _from("compat.helpers", "recursive_getattr", "recursive_setattr")
_NVTX = _from("compat.helpers", "instrument_w_nvtx")
_ACCELERATOR = _from("compat.helpers", "is_current_accelerator_supported")
_LOGGING = _from("log", "logger") | _from(
    "compat.logs", "log_dist", "log_dist_once", "set_log_level_from_string"
)

_BASE_OPTIMIZER = _from("optim.engine_optimizer", DeepSpeedOptimizer="EngineOptimizer")
_WRAPPERS = _BASE_OPTIMIZER | _from("compat.wrappers", "ZeROOptimizer")
_FUSED_ADAM = _from("optim.adam", "FusedAdam")
_CPU_ADAM = _from("compat.optimizers", "DeepSpeedCPUAdam")
_ADAGRAD = _from("compat.optimizers", "DeepSpeedCPUAdagrad")
_LAMB = _from("compat.optimizers", "FusedLamb")
_LION = _from("optim.lion", FusedLion="Lion", DeepSpeedCPULion="Lion")

_PIPELINE = _from("compat.refused", "PipelineModule", "LayerSpec", "TiedLayerSpec")
_PIPELINE_ENGINE = _from("compat.refused", "PipelineEngine")
_ZERO = _from("compat.refused", "TiledLinear")
_OFFLOAD = _from("zero.store", "OffloadStateTypeEnum") | _from(
    "compat.config", "OffloadDeviceEnum", "DeepSpeedZeroOffloadOptimizerConfig",
    "DeepSpeedZeroOffloadParamConfig",
)  # fmt: skip
_LEAF_MODULES = _from(
    "compat.leaf_modules", "z3_leaf_module", "get_z3_leaf_modules", "set_z3_leaf_module",
    "set_z3_leaf_modules", "set_z3_leaf_modules_by_name", "set_z3_leaf_modules_by_suffix",
    "unset_z3_leaf_modules",
)  # fmt: skip
_CHECKPOINTING = _from("compat.helpers", "CheckpointFunction") | _from(
    "recompute.functions", CudaRNGStatesTracker="RandomStreams"
)
_COMM = _from(
    "compat.comm", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce",
    "all_to_all", "all_to_all_single", "allgather_fn", "barrier", "broadcast",
    "broadcast_object_list", "configure", "gather", "get_all_ranks_from_group", "get_global_rank",
    "inference_all_reduce", "init_distributed", "initialize_mesh_device", "mpi_discovery", "recv",
    "reduce", "reduce_scatter", "reduce_scatter_fn", "reduce_scatter_tensor", "reset_log",
    "scatter", "send", has_all_gather_into_tensor="has_flat_collectives",
    has_reduce_scatter_tensor="has_flat_collectives",
)  # fmt: skip
_PROFILER = _from(
    "compat.flops_profiler", "FlopsProfiler", "get_model_profile", "duration_to_string",
    "flops_to_string", "macs_to_string", "number_to_string", "params_to_string",
)  # fmt: skip
_GROUPS = {
    **_groups("get_data_parallel", "data_parallel"),
    **_groups("get_model_parallel", "model_parallel"),
    **_groups("get_tensor_model_parallel", "tensor_model_parallel"),
}

#: These have the names listed, each as "module:attribute".
NAMES = {
    "deepspeed": {
        **_ENGINE | _CONFIG | _VERSION | _LOADER | _LOGGING | _ON_DEVICE | _WRAPPERS,
        **_PIPELINE_ENGINE,
        **_from("accelerator", "get_accelerator"),
        **_from("compat.comm", "init_distributed"),
        **_from("engine.initialize", "add_config_arguments"),
        **_from("compat.engine", "initialize"),
        **_from("compat.schedules", "add_tuning_arguments"),
        **_from("compat.refused", "InferenceEngine", "PipelineModule"),
        **_from("compat.refused", init_inference="InferenceEngine"),
        **_from("zero.tensor_parallel", "tp_model_init"),
    },
    "deepspeed.accelerator": _ACCELERATOR,
    "deepspeed.accelerator.real_accelerator": _ACCELERATOR,
    "deepspeed.checkpoint.utils": _from("compat.helpers", "clone_tensors_for_torch_save"),
    "deepspeed.checkpointing": _CHECKPOINTING,
    "deepspeed.comm": _COMM,
    "deepspeed.comm.comm": _COMM,
    "deepspeed.compression.helper": _DOTTED_NAMES,
    "deepspeed.dist": _COMM,
    "deepspeed.elasticity": _from("compat.refused", compute_elastic_config="Elasticity"),
    "deepspeed.env_report": _from("cli.deepspeed", main="env_report", cli_main="env_report"),
    "deepspeed.git_version_info": _from("compat.version", "version", "git_hash", "git_branch"),
    "deepspeed.launcher.launch": _from("cli.deepspeed", main="launch"),
    "deepspeed.launcher.runner": {
        **_from("launcher.exports", DEEPSPEED_ENVIRONMENT_NAME="ENVIRONMENT_FILE"),
        **_from("launcher.exports", EXPORT_ENVS="FORWARDED_PREFIXES"),
        **_from("cli.deepspeed", main="runner"),
    },
    "deepspeed.moe.layer": _from("compat.refused", "MoE"),
    "deepspeed.moe.utils": _from(
        "compat.helpers", "is_moe_param", "split_params_into_different_moe_groups_for_optimizer"
    ),
    "deepspeed.monitor.config": {
        **_from("compat.config", "CSVConfig", "TensorBoardConfig", "WandbConfig"),
        **_from("compat.config", "DeepSpeedMonitorConfig", "get_monitor_config"),
    },
    "deepspeed.monitor.monitor": _from("compat.monitor", "MonitorMaster"),
    "deepspeed.ops": _from("compat.ops", __compatible_ops__="compatible_ops"),
    "deepspeed.ops.adagrad": _ADAGRAD,
    "deepspeed.ops.adagrad.cpu_adagrad": _ADAGRAD,
    "deepspeed.ops.adam": _FUSED_ADAM | _CPU_ADAM,
    "deepspeed.ops.adam.cpu_adam": _CPU_ADAM,
    "deepspeed.ops.adam.fused_adam": _FUSED_ADAM,
    "deepspeed.ops.lamb": _LAMB,
    "deepspeed.ops.lamb.fused_lamb": _LAMB,
    "deepspeed.ops.lion": _LION,
    "deepspeed.ops.lion.cpu_lion": _LION,
    "deepspeed.ops.lion.fused_lion": _LION,
    "deepspeed.ops.op_builder": _from(
        "compat.ops", "AsyncIOBuilder", "CPUAdagradBuilder", "FusedLambBuilder"
    ),
    "deepspeed.pipe": _PIPELINE,
    "deepspeed.profiling.flops_profiler": _PROFILER,
    "deepspeed.profiling.flops_profiler.profiler": _PROFILER,
    "deepspeed.runtime": _BASE_OPTIMIZER,
    "deepspeed.runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "deepspeed.runtime.base_optimizer": _WRAPPERS,
    "deepspeed.runtime.bf16_optimizer": _from("compat.wrappers", "BF16_Optimizer"),
    "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine": _from(
        "compat.helpers", "TorchCheckpointEngine"
    ),
    "deepspeed.runtime.config": _CONFIG,
    "deepspeed.runtime.dataloader": _LOADER | _from("data", "RepeatingLoader"),
    "deepspeed.runtime.engine": _ENGINE,
    "deepspeed.runtime.fp16.fused_optimizer": _from("compat.wrappers", "FP16_Optimizer"),
    "deepspeed.runtime.fp16.onebit": _from(
        "compat.refused", "OnebitAdam", "OnebitLamb", "ZeroOneAdam"
    ),
    "deepspeed.runtime.pipe": _PIPELINE,
    "deepspeed.runtime.pipe.engine": _PIPELINE_ENGINE,
    "deepspeed.runtime.pipe.module": _PIPELINE,
    "deepspeed.runtime.sequence_parallel.ulysses_sp": {
        **_from("parallel.sequence.attention", "UlyssesSPAttentionHF"),
        **_from("parallel.sequence.loader", "UlyssesSPDataLoaderAdapter"),
        **_from("recompute.tiles", "TiledFusedLogitsLoss", "TiledMLP", "sequence_tiled_compute"),
    },
    "deepspeed.sequence.layer": _from("parallel.sequence.exchange", "DistributedAttention"),
    "deepspeed.runtime.torch_autocast": _from("compat.helpers", "autocast_if_enabled"),
    "deepspeed.runtime.utils": {
        **_from("utils", "see_memory_usage"),
        **_from("compat.helpers", "clip_grad_norm_", "get_global_norm", "DummyOptim"),
        **_from("compat.helpers", "empty_cache", "memory_status", "move_to_device"),
        **_from("compat.helpers", "set_random_seed"),
    },
    "deepspeed.runtime.zero": _ZERO,
    "deepspeed.runtime.zero.config": {
        **_OFFLOAD,
        **_from("compat.config", "DeepSpeedZeroConfig", "ZeroStageEnum"),
    },
    "deepspeed.runtime.zero.offload_config": _OFFLOAD,
    "deepspeed.runtime.zero.partition_parameters": {
        **_from("compat.helpers", "is_zero_param", "zero_wrapper_for_fp_tensor_constructor"),
        **_from("zero", PartitionedParamStatus="ZeroParamStatus"),
    },
    "deepspeed.runtime.zero.stage3": {
        **_estimators(3),
        **_from("compat.wrappers", "DeepSpeedZeroOptimizer_Stage3"),
    },
    "deepspeed.runtime.zero.stage_1_and_2": {
        **_estimators(2),
        **_from("compat.wrappers", "DeepSpeedZeroOptimizer"),
    },
    "deepspeed.runtime.zero.utils": _from("compat.helpers", "is_zero_param"),
    "deepspeed.utils": {
        **_LOGGING | _DOTTED_NAMES | _GROUPS | _LEAF_MODULES | _NVTX | _ON_DEVICE,
        **_from("comm", "is_initialized"),
        **_from("data", "RepeatingLoader"),
    },
    "deepspeed.utils.groups": {
        **_GROUPS,
        **_groups("_get_data_parallel", "data_parallel"),
        **_groups("_get_model_parallel", "model_parallel"),
        **_groups("_get_sequence_parallel", "sequence_parallel"),
        **_groups("_get_sequence_data_parallel", "shard"),
        **_from("compat.groups", "mpu"),
    },
    "deepspeed.utils.init_on_device": _ON_DEVICE,
    "deepspeed.utils.logging": _LOGGING | _from("compat.logs", "LoggerFactory"),
    "deepspeed.utils.module_utils": _DOTTED_NAMES,
    "deepspeed.utils.nvtx": _NVTX,
    "deepspeed.utils.timer": _from("compat.timers", "SynchronizedWallClockTimer"),
    "deepspeed.utils.zero_to_fp32": _from(
        "checkpoint.export",
        "convert_zero_checkpoint_to_fp32_state_dict",
        "get_fp32_state_dict_from_zero_checkpoint",
        "load_state_dict_from_zero_checkpoint",
    )
    | _from("compat.checkpoint_files", "get_model_state_file", "get_optim_files"),
}

#: What `python -m` runs, as "module:function".
COMMANDS = {
    "deepspeed.checkpoint.ds_to_universal": "zerocore.cli.deepspeed:ds_to_universal",
    "deepspeed.env_report": "zerocore.cli.deepspeed:env_report",
    "deepspeed.launcher.launch": "zerocore.cli.deepspeed:launch",
    "deepspeed.launcher.runner": "zerocore.cli.deepspeed:runner",
    "deepspeed.utils.zero_to_fp32": "zerocore.cli.export:zero_to_fp32",
}

#: These serve processes that only launch, and so load no engine.
WITHOUT_TORCH = ("deepspeed.launcher",)

#: All kinds, and the packages that lead to them.
MODULES = {
    path.rsplit(".", depth)[0]
    for path in MIRRORS | NAMES | COMMANDS
    for depth in range(path.count(".") + 1)
}
