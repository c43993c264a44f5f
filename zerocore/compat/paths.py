"""Where each of DeepSpeed's paths leads. Anything that is not here is an error that says so."""


def _from(home: str, *names: str, **renamed: str) -> dict[str, str]:
    pairs = {name: name for name in names} | renamed
    return {theirs: f"zerocore.{home}:{ours}" for theirs, ours in pairs.items()}


def _estimators(stage: int) -> dict[str, str]:
    stem = f"estimate_zero{stage}_model_states_mem_needs"
    return _from("memory", stem, f"{stem}_all_cold", f"{stem}_all_live")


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
    "deepspeed.runtime.lr_schedules": "zerocore.optim.schedules",
    "deepspeed.runtime.zero": "zerocore.zero",
    "deepspeed.runtime.zero.partition_parameters": "zerocore.zero",
    "deepspeed.utils": "zerocore.utils",
    "deepspeed.utils.tensor_fragment": "zerocore.utils",
    "deepspeed.zero": "zerocore.zero",
    "deepspeed.zero.partition_parameters": "zerocore.zero",
}

_ENGINE = _from("engine.engine", DeepSpeedEngine="Engine")
_LOGGING = _from("log", "logger") | _from(
    "compat.logs", "log_dist", "log_dist_once", "set_log_level_from_string"
)
_FUSED_ADAM = _from("optim.adam", "FusedAdam")
_CPU_ADAM = _from("compat.optimizers", "DeepSpeedCPUAdam")
_PIPELINE = _from("compat.refused", "PipelineModule", "LayerSpec", "TiedLayerSpec")
_PIPELINE_ENGINE = _from("compat.refused", "PipelineEngine")
_BASE_OPTIMIZER = _from("optim.engine_optimizer", DeepSpeedOptimizer="EngineOptimizer")
_LAMB = _from("compat.optimizers", "FusedLamb")
_DOTTED_NAMES = _from("compat.helpers", "recursive_getattr", "recursive_setattr")
_ZERO = _from("compat.refused", "MiCS_Init", "TiledLinear")

#: These have the names listed, each as "module:attribute".
NAMES = {
    "deepspeed": {
        **_ENGINE,
        **_LOGGING,
        **_PIPELINE_ENGINE,
        **_BASE_OPTIMIZER,
        **_from("compat.version", "version", __git_hash__="git_hash", __git_branch__="git_branch"),
        **_from("compat.version", __version_major__="major", __version_minor__="minor"),
        **_from("compat.version", __version_patch__="patch"),
        **_from("accelerator", "get_accelerator"),
        **_from("comm.world", "init_distributed"),
        **_from("engine.initialize", "add_config_arguments"),
        **_from("compat.engine", "initialize"),
        **_from("compat.refused", "InferenceEngine", "PipelineModule"),
        **_from("compat.refused", init_inference="InferenceEngine", tp_model_init="TensorParallel"),
    },
    "deepspeed.checkpoint.utils": _from("compat.helpers", "clone_tensors_for_torch_save"),
    "deepspeed.compression.helper": _DOTTED_NAMES,
    "deepspeed.elasticity": _from("compat.refused", compute_elastic_config="Elasticity"),
    "deepspeed.git_version_info": _from("compat.version", "version", "git_hash", "git_branch"),
    "deepspeed.launcher.runner": {
        **_from("launcher.exports", DEEPSPEED_ENVIRONMENT_NAME="ENVIRONMENT_FILE"),
        **_from("cli.main", main="run_or_exit"),
    },
    "deepspeed.moe.layer": _from("compat.refused", "MoE"),
    "deepspeed.moe.utils": _from(
        "compat.refused", split_params_into_different_moe_groups_for_optimizer="MoE"
    ),
    "deepspeed.ops.adagrad": _from("compat.optimizers", "DeepSpeedCPUAdagrad"),
    "deepspeed.ops.adam": _FUSED_ADAM | _CPU_ADAM,
    "deepspeed.ops.adam.cpu_adam": _CPU_ADAM,
    "deepspeed.ops.adam.fused_adam": _FUSED_ADAM,
    "deepspeed.ops.lamb": _LAMB,
    "deepspeed.ops.lion": _from("optim.lion", FusedLion="Lion", DeepSpeedCPULion="Lion"),
    "deepspeed.pipe": _PIPELINE,
    "deepspeed.runtime": _BASE_OPTIMIZER,
    "deepspeed.runtime.base_optimizer": _BASE_OPTIMIZER,
    "deepspeed.runtime.dataloader": _from(
        "data", "RepeatingLoader", DeepSpeedDataLoader="DataLoader"
    ),
    "deepspeed.runtime.engine": _ENGINE,
    "deepspeed.runtime.fp16.onebit": _from(
        "compat.refused", "OnebitAdam", "OnebitLamb", "ZeroOneAdam"
    ),
    "deepspeed.runtime.pipe": _PIPELINE,
    "deepspeed.runtime.pipe.engine": _PIPELINE_ENGINE,
    "deepspeed.runtime.pipe.module": _PIPELINE,
    "deepspeed.runtime.utils": _from("utils", "see_memory_usage"),
    "deepspeed.runtime.zero": _ZERO,
    "deepspeed.runtime.zero.config": _from("compat.config", "ZeroStageEnum"),
    "deepspeed.runtime.zero.offload_config": {
        **_from("compat.config", "OffloadDeviceEnum"),
        **_from("zero.store", "OffloadStateTypeEnum"),
    },
    "deepspeed.runtime.zero.partition_parameters": {
        **_from("compat.helpers", "zero_wrapper_for_fp_tensor_constructor"),
        **_from("zero", PartitionedParamStatus="ZeroParamStatus"),
    },
    "deepspeed.runtime.zero.stage3": _estimators(3),
    "deepspeed.runtime.zero.stage_1_and_2": _estimators(2),
    "deepspeed.utils": {
        **_LOGGING,
        **_from("data", "RepeatingLoader"),
        **_DOTTED_NAMES,
        **_from("comm", "is_initialized"),
        **_from("compat.helpers", "set_z3_leaf_modules"),
    },
    "deepspeed.utils.logging": _LOGGING | _from("compat.logs", "LoggerFactory"),
    "deepspeed.utils.module_utils": _DOTTED_NAMES,
    "deepspeed.utils.timer": _from("compat.timers", "SynchronizedWallClockTimer"),
    "deepspeed.zero": _ZERO,
    "deepspeed.utils.zero_to_fp32": _from(
        "checkpoint.export",
        "convert_zero_checkpoint_to_fp32_state_dict",
        "get_fp32_state_dict_from_zero_checkpoint",
        "load_state_dict_from_zero_checkpoint",
    )
    | _from("compat.checkpoint_files", "get_model_state_file", "get_optim_files"),
}

#: These serve processes that only launch, and so load no engine.
WITHOUT_TORCH = ("deepspeed.launcher",)

#: Both kinds, and the packages that lead to them.
MODULES = {
    path.rsplit(".", depth)[0] for path in MIRRORS | NAMES for depth in range(path.count(".") + 1)
}
