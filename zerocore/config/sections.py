"""The small sections: precision, activation checkpointing, checkpoints and monitors."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from zerocore.config.keys import Section, hint, works
from zerocore.config.values import (
    AnyCase,
    Count,
    Dtype,
    Expects,
    Flag,
    GroupSize,
    HalfDtype,
    Integer,
    Names,
    Number,
    Numeric,
    PositiveCount,
    StateDtype,
    Switch,
    SwitchedByPresence,
    Text,
    unquote,
)

# The scale multiplies an fp32 loss, so it must be finite in fp32.
_ScalePower = Annotated[int, Field(ge=0, le=127), Numeric, Expects("a whole number up to 127")]
_TagValidation = Annotated[
    Literal["ignore", "warn", "fail"], AnyCase, Expects('"ignore", "warn" or "fail"')
]


class Fp16Config(Section):
    enabled: Flag = works(False, "Train in fp16, with fp32 master weights and a scaled loss.")
    auto_cast: Flag = works(False, "Cast the floating positional inputs of forward to fp16.")
    loss_scale: Number = works(0.0, "A static loss scale; 0 selects a dynamic one.")
    initial_scale_power: _ScalePower = works(16, "A dynamic scale starts at 2 to this power.")
    loss_scale_window: Count = works(1000, "Clean steps before the scale doubles.")
    hysteresis: Count = works(2, "Overflows that it takes to halve the scale.")
    consecutive_hysteresis: Flag = works(False, "Count only overflows in a row.")
    min_loss_scale: Number = works(1.0, "The floor of a dynamic scale.")
    fp16_master_weights_and_grads: Flag | None = hint("Master weights stay in fp32.", warns=True)


class Bf16Config(Section):
    enabled: Flag = works(False, "Train in bf16, with fp32 master weights.")
    check_grad_overflow: Flag = works(
        True, "Skip steps with Inf or NaN gradients. If false, they are applied unclipped."
    )
    immediate_grad_update: Flag | None = hint("Gradients are always accumulated as they arrive.")
    bf16_master_weights_and_grads: Flag = works(
        False, "Adam keeps no master, and rounds weights stochastically. Gradients add up in bf16."
    )
    bf16_optimizer_states: Flag = works(
        False, "Adam's moments are bf16, unless `data_types.optimizer_state_dtype` is set."
    )


class AutocastConfig(Section):
    enabled: Flag = works(False, "Run forward under `torch.autocast`.")
    dtype: HalfDtype | None = works(None, "The autocast dtype; by default the device's own.")
    lower_precision_safe_modules: Names | None = hint(
        "`communication_data_type` sets the dtype in which all gradients travel."
    )


class DataTypesConfig(Section):
    grad_accum_dtype: Dtype | None = works(
        None, "Gradients add up in this dtype. Unset: fp32, once they have been reduced."
    )
    optimizer_state_dtype: StateDtype | None = works(
        None, "Adam stores its moments in this dtype, with block scales for int8. Unset: fp32."
    )
    buffer_dtype: Dtype | None = works(None, "Cast floating buffers, which else keep their dtype.")
    param_dtype: Dtype | None = hint("It must match what the `fp16` and `bf16` sections select.")
    keep_in_fp32_modules: Names | None = hint(
        "Leave `buffer_dtype` out to keep buffers as they are.", warns=True
    )


class ActivationCheckpointingConfig(Section):
    enabled: Flag = works(False, "Recompute each block's activations in backward.")
    cpu_checkpointing: Flag = works(False, "Keep the saved inputs on the host. Implies `enabled`.")
    partition_activations: Flag = works(False, "Implies `enabled`.")
    modules: Names = works((), "Class names of the blocks; by default they are found.")
    every: PositiveCount = works(1, "Checkpoint only every n-th block.")
    contiguous_memory_optimization: Flag | None = hint("Saved inputs are not copied to a buffer.")
    number_checkpoints: Count | None = hint("There is no buffer to size.")
    synchronize_checkpoint_boundary: Flag | None = hint("Streams already order the work.")
    profile: Flag | None = hint("Use `torch.profiler` to time recomputation.", warns=True)

    @model_validator(mode="before")
    @classmethod
    def _imply_enabled(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        switches = (given.get(name) for name in ("cpu_checkpointing", "partition_activations"))
        return {"enabled": any(unquote(switch) == 1 for switch in switches), **given}


_NO_GRAPH_PASSES = "It tunes DeepCompile's graph passes; here collectives stay outside the graphs."
_USE_ARGUMENTS = "Set `deepcompile`, or call `engine.compile` with its arguments."


class CompileConfig(Section):
    deepcompile: Flag = works(False, "`initialize` calls `engine.compile()`.")
    enabled: Flag | None = hint(_USE_ARGUMENTS)
    disable: Flag | None = hint(_USE_ARGUMENTS)
    backend: Text | None = hint(_USE_ARGUMENTS)
    kwargs: Switch | None = hint(_USE_ARGUMENTS)
    offload_activation: Flag | None = hint("Use `cpu_checkpointing`.", warns=True)
    offload_opt_states: Flag | None = hint("Use `offload_optimizer`.", warns=True)
    offload_parameters: Flag | None = hint("Use `offload_param`.", warns=True)
    free_activation: Flag | None = hint(_NO_GRAPH_PASSES)
    free_activation_threshold: Count | None = hint(_NO_GRAPH_PASSES)
    double_buffer: Flag | None = hint(_NO_GRAPH_PASSES)
    symmetric_memory: Flag | None = hint(_NO_GRAPH_PASSES)
    debug_log: Flag | None = hint(_NO_GRAPH_PASSES)
    sync_before_reduce: Flag | None = hint(_NO_GRAPH_PASSES)
    sync_after_reduce: Flag | None = hint(_NO_GRAPH_PASSES)
    sync_before_allgather: Flag | None = hint(_NO_GRAPH_PASSES)
    sync_after_allgather: Flag | None = hint(_NO_GRAPH_PASSES)
    keep_int_input_tensors: Flag | None = hint(_NO_GRAPH_PASSES)
    keep_all_input_tensors: Flag | None = hint(_NO_GRAPH_PASSES)


_OWN_PLAN = "The model's transformers plan decides. For another, use torch's `parallelize_module`."


class TensorParallelConfig(Section):
    autotp_size: GroupSize = works(1, "Among how many consecutive ranks each layer is split.")
    tp_overlap_comm: Flag | None = hint("Layers with one input share its all-reduce instead.")
    vocab_parallel_lm_head: Flag | None = hint("The head is split, and its logits are gathered.")
    vocab_parallel_embedding: Flag | None = hint("An embedding is split if the head is tied to it.")
    preset_model: Text | None = hint(_OWN_PLAN, warns=True)
    partition_config: SwitchedByPresence | None = hint(_OWN_PLAN, warns=True)


class CheckpointConfig(Section):
    use_node_local_storage: Flag = works(False, "Each node saves its part to its own disk.")
    tag_validation: _TagValidation | None = hint("Ranks must always agree on the tag.")
    load_universal: Flag | None = hint("There is one format, for any number of ranks.")
    parallel_write: Switch | None = hint("Each rank writes its own shard.")
    writer: Switch | None = hint("There is one writer.")
    checkpoint_serialization: Flag | None = hint("There is one format.")


class FileMonitorConfig(Section):
    enabled: Flag = works(False, "Record the loss, learning rate and loss scale.")
    output_path: Text = works("", "The folder to write under.")
    job_name: Text = works("DeepSpeedJobName", "The folder of this run, inside `output_path`.")


class WandbConfig(Section):
    enabled: Flag = works(False, "Record the loss, learning rate and loss scale.")
    project: Text = works("deepspeed", "The project of the run.")
    team: Text | None = works(None, "The entity that owns the run.")
    group: Text | None = works(None, "The group of the run.")


class FlopsProfilerConfig(Section):
    enabled: Flag = works(False, "Count one update's FLOPs, and report FLOP/s from then on.")
    profile_step: Integer = works(1, "The updates that come before the counted one.")
    module_depth: Integer = works(-1, "How deep the costliest classes are listed; -1 is all.")
    top_modules: Integer = works(1, "How many classes are listed at each depth.")
    detailed: Flag = works(True, "Add a table with every module.")
    output_file: Text | None = works(None, "Where the report goes; by default standard output.")
    recompute_fwd_factor: Number = works(
        0.0, "Where backward cannot be counted, it is taken as 2 plus this many forwards."
    )


class CommsLoggerConfig(Section):
    enabled: Flag = works(False, "Count collectives, for `comm.log_summary()`.")
    verbose: Flag = works(False, "Log each one.")
    prof_all: Flag = works(True, "Count all kinds.")
    prof_ops: Names = works((), "Otherwise these, such as `all_reduce`.")
    debug: Flag | None = hint("Collectives are listed by kind and size, not by caller.")
