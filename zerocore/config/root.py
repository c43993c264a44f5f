"""The top level of the config."""

from typing import Annotated, Literal

from zerocore.config.builders import OptimizerConfig, SchedulerConfig
from zerocore.config.keys import Section, hint, refused, works
from zerocore.config.sections import (
    ActivationCheckpointingConfig,
    AutocastConfig,
    Bf16Config,
    CheckpointConfig,
    CommsLoggerConfig,
    CompileConfig,
    DataTypesConfig,
    FileMonitorConfig,
    FlopsProfilerConfig,
    Fp16Config,
    TensorParallelConfig,
    WandbConfig,
)
from zerocore.config.values import (
    AnyCase,
    Count,
    Dtype,
    Expects,
    Flag,
    GroupSize,
    Interval,
    NumberOrFlag,
    PositiveCount,
    PositiveNumber,
    Switch,
    SwitchedByPresence,
    Text,
)
from zerocore.config.zero import ZeroConfig

_ONE_DIVISOR = "Gradients are divided by the number of ranks in one fixed place."

_ReduceOp = Annotated[Literal["mean", "sum"], AnyCase, Expects('"mean"')]


def _out_of_scope(feature: str) -> bool:
    return refused(f"{feature} is not supported. Remove the section or switch it off.")


class Config(Section):
    """A checked config. Make one with `load_config`."""

    train_batch_size: PositiveCount | None = works(
        None, "Samples per optimizer step: micro-batch x accumulation steps x data-parallel ranks."
    )
    train_micro_batch_size_per_gpu: PositiveCount | None = works(
        None, "Samples per forward pass on one rank."
    )
    gradient_accumulation_steps: PositiveCount | None = works(
        None, "Micro-batches per optimizer step; 1 unless the two sizes imply more."
    )
    managed_gradient_accumulation: Flag = works(True, "If false, every `step()` updates.")
    gradient_clipping: NumberOrFlag = works(
        1.0, "Limit of the global gradient norm; 0 is no limit."
    )
    max_consecutive_skips: Count = works(50, "Raise after so many skips in a row; 0 is never.")
    scale_local_gradients: Flag = works(
        True, "Divide rank-local parameters' gradients by the data-parallel size, like the rest."
    )
    communication_data_type: Dtype | None = works(
        None, "The dtype in which gradients are reduced; by default the model's."
    )
    sequence_parallel_size: GroupSize = works(
        1, "Among how many ranks the script splits each sequence. Their gradients are summed."
    )
    sequence_tile_size: Count = works(
        0, "Above 0, run a Hugging Face model's MLPs and loss on this many tokens at a time."
    )
    same_host_transport: Flag = works(True, "CPU ranks of one host talk through shared memory.")
    dataloader_drop_last: Flag = works(False, "The engine's loader drops an incomplete last batch.")
    steps_per_print: Interval = works(None, "Log a line of progress every so many steps.")
    wall_clock_breakdown: Flag = works(False, "Time forward, backward, communication and update.")
    strict: Flag = works(False, "An unknown key is an error instead of a warning.")

    fp16: Fp16Config = works(Fp16Config(), "Half precision with loss scaling.")
    bf16: Bf16Config = works(Bf16Config(), "Half precision without loss scaling.", "bfloat16")
    torch_autocast: AutocastConfig = works(AutocastConfig(), "Mixed precision by PyTorch's rules.")
    data_types: DataTypesConfig = works(
        DataTypesConfig(), "Dtypes of gradients, state and buffers."
    )
    optimizer: OptimizerConfig | None = works(
        None, "The optimizer, unless one is passed to `initialize`."
    )
    scheduler: SchedulerConfig | None = works(
        None, "The learning-rate schedule, unless one is passed to `initialize`."
    )
    zero_optimization: ZeroConfig = works(ZeroConfig(), "What is sharded, and where it lives.")
    activation_checkpointing: ActivationCheckpointingConfig = works(
        ActivationCheckpointingConfig(), "Trade compute for activation memory."
    )
    tensor_parallel: TensorParallelConfig = works(
        TensorParallelConfig(), "Split each large layer among ranks."
    )
    compile: CompileConfig = works(CompileConfig(), "Run the blocks through `torch.compile`.")
    checkpoint: CheckpointConfig = works(CheckpointConfig(), "How checkpoints are stored.")
    tensorboard: FileMonitorConfig = works(FileMonitorConfig(), "Metrics for TensorBoard.")
    csv_monitor: FileMonitorConfig = works(FileMonitorConfig(), "Metrics as CSV files.")
    wandb: WandbConfig = works(WandbConfig(), "Metrics for Weights & Biases.")
    flops_profiler: FlopsProfilerConfig = works(FlopsProfilerConfig(), "Operations by module.")
    comms_logger: CommsLoggerConfig = works(CommsLoggerConfig(), "Collectives by kind and size.")

    zero_allow_untested_optimizer: Flag | None = hint("No optimizer needs permission.")
    zero_force_ds_cpu_optimizer: Flag | None = hint("Offload needs no particular optimizer class.")
    prescale_gradients: Flag | None = hint(_ONE_DIVISOR)
    gradient_predivide_factor: PositiveNumber | None = hint(_ONE_DIVISOR)
    sparse_gradients: Flag | None = hint("Gradients are reduced as dense tensors.")
    disable_allgather: Flag | None = hint("Updated weights are always all-gathered.")
    graph_harvesting: Flag | None = hint("The update is already fused.")
    data_parallel_size: PositiveCount | None = hint("It follows from the process group.")
    seq_parallel_communication_data_type: Dtype | None = works(
        None, "Replaces `communication_data_type` under sequence parallelism. Unset: fp32."
    )
    use_data_before_expert_parallelism: Flag | None = hint("There is no expert parallelism.")
    vocabulary_size: Count | None = hint("It only sets off DeepSpeed's advice on alignment.")
    aio: Switch | None = hint("NVMe offload sizes its own requests, and needs no libaio.")
    pipeline: Switch | None = hint("It tunes pipeline modules, which `initialize` refuses.")
    timers: Switch | None = hint("`steps_per_print` alone decides what is reported.")
    log_level: Text | None = hint("Set the level of Python's `zerocore` logger.", warns=True)
    disable_python_gc: Flag | None = hint("Call `gc.disable()` in the script.", warns=True)
    dump_state: Flag | None = hint("`zerocore check` lists what is in effect.", warns=True)
    memory_breakdown: Flag | None = hint("Call `engine.memory_report()`.", warns=True)

    gradient_allreduce_op: _ReduceOp = refused(
        "Gradients are always averaged. For a sum, multiply the loss by the world size.", "mean"
    )
    amp: Switch = refused("Apex AMP is not supported. Use `torch_autocast`, `bf16` or `fp16`.")
    expert_parallel: Switch = _out_of_scope("Automatic expert parallelism (MoE)")
    sparse_attention: SwitchedByPresence = _out_of_scope("Sparse attention")
    autotuning: Switch = _out_of_scope("Autotuning")
    hybrid_engine: Switch = _out_of_scope("The hybrid inference engine")
    elasticity: Switch = _out_of_scope("Elastic batch sizing")
    curriculum_learning: Switch = _out_of_scope("Curriculum learning")
    data_efficiency: Switch = _out_of_scope("The data efficiency library")
    compression_training: Switch = _out_of_scope("Compression training")
    quantize_training: Switch = _out_of_scope("Quantized training")
    weight_quantization: SwitchedByPresence = _out_of_scope("Weight quantization")
    progressive_layer_drop: Switch = _out_of_scope("Progressive layer dropping")
    eigenvalue: Switch = _out_of_scope("Eigenvalue estimation")
    nebula: Switch = _out_of_scope("Nebula checkpointing")
    datastates: SwitchedByPresence = _out_of_scope("DataStates checkpointing")
    comet: Switch = _out_of_scope("The Comet monitor")
