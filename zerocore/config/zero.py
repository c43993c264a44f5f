"""The `zero_optimization` section, with offload and ZenFlow."""

import sys
from typing import Annotated, Literal

from zerocore.config.keys import Section, hint, refused, works
from zerocore.config.values import (
    AnyCase,
    Count,
    CountOrAuto,
    Expects,
    Flag,
    GroupSize,
    Integer,
    Numeric,
    PositiveSize,
    ProperShare,
    Share,
    Size,
    Switch,
    SwitchedByPresence,
    Text,
)

_PIPELINED = "On NVMe, reads and writes always overlap the update."
_SHARD_BUFFERS = "On NVMe, each shard in transit gets a buffer of its own length."
_QUANTIZED = "Quantized communication is not supported. Remove the key."
_ONE_FORMAT = "There is one checkpoint format, with fp32 weights, for any number of ranks."
_BY_BLOCK = "Weights are unsharded a block at a time."

_Stage = Annotated[Literal[0, 1, 2, 3], Numeric, Expects("0, 1, 2 or 3")]
_Device = Annotated[Literal["none", "cpu", "nvme"], AnyCase, Expects('"none", "cpu" or "nvme"')]
_SelectStrategy = Annotated[
    Literal["auto", "step", "epoch"], AnyCase, Expects('"step", "epoch" or "auto"')
]


class OffloadConfig(Section):
    device: _Device = works("none", '"cpu" keeps it in host memory, and "nvme" on a disk.')
    pin_memory: Flag = works(True, "Page-lock the host buffers, for faster copies.")
    nvme_path: Text | None = works(None, 'The folder for "nvme". Ranks and jobs may share it.')


class OptimizerOffloadConfig(OffloadConfig):
    buffer_count: Count = works(4, "On NVMe, tiles in host memory at once; at least 3 are.")
    ratio: Share | None = hint("All of the optimizer state is offloaded.")
    pipeline_read: Flag | None = hint(_PIPELINED)
    pipeline_write: Flag | None = hint(_PIPELINED)
    fast_init: Flag | None = hint("On NVMe, only the weights are written at the start.")
    super_offload: Flag | None = hint("There is one offload path for all hardware.")
    cpuadam_cores_perc: Share | None = hint("The host update runs on this rank's cores.")


class ParameterOffloadConfig(OffloadConfig):
    max_in_cpu: Size = works(0, "On NVMe, elements of each rank's shards that stay on the host.")
    buffer_count: Count | None = hint(_SHARD_BUFFERS)
    buffer_size: Size | None = hint(_SHARD_BUFFERS)


class ZenFlowConfig(Section):
    topk_ratio: ProperShare = works(0.1, "Share of columns updated on the device at every step.")
    update_interval: CountOrAuto = works("auto", "Applied steps between updates on the host.")
    select_strategy: _SelectStrategy = works("auto", "The unit of `select_interval`.")
    select_interval: CountOrAuto = works(
        "auto", 'Time between selections; "auto" is one epoch, or 100 steps without a loader.'
    )
    auto_ratio: Share = works(0.99, 'Share of matrices that must vote to end an "auto" interval.')
    full_warm_up_rounds: Count = works(0, "First steps that are plain synchronous Adam.")
    overlap_step: Flag = works(False, "Run the host update beside training.")
    compensate_interval: Flag = works(
        False, "Have a host update go as far as Adam would in its interval. For fine-tuning."
    )
    offload: Flag = works(False, "Keep the selected columns' moments on the host between uses.")
    pt_reserved_cores_perc: Share = works(0.5, "Share of this rank's cores left to training.")
    steps_per_epoch: Count | None = hint("The length of an epoch comes from the engine's loader.")


class ZeroConfig(Section):
    stage: _Stage = works(0, "Stage 1 shards optimizer state, 2 also gradients, 3 also weights.")
    reduce_bucket_size: PositiveSize = works(
        500_000_000, "Most elements reduced at once, but for a stage 3 block on GPUs."
    )
    allgather_bucket_size: PositiveSize = works(
        500_000_000, "Most elements all-gathered at once, with the same exception."
    )
    overlap_comm: Flag = works(
        True, "Reduce beside backward, and all-gather updated weights beside forward."
    )
    compute_grad_norm: Flag = works(True, "If false, no norm is reported. Needs clipping off.")
    ignore_unused_parameters: Flag = works(
        True, "If false, a parameter without a gradient is an error."
    )
    stage3_prefetch_bucket_size: Size = works(
        50_000_000,
        "Most elements prefetched, if that is more than the next block. 0 prefetches none.",
        "prefetch_bucket_size",
    )
    stage3_param_persistence_threshold: Size = works(
        100_000, "Parameters up to this size stay unsharded.", "param_persistence_threshold"
    )
    stage3_model_persistence_threshold: Size = works(
        sys.maxsize, "Most elements that stay unsharded in all.", "model_persistence_threshold"
    )
    stage3_max_live_parameters: Size = works(
        1_000_000_000,
        "Prefetching and reuse stop at this many unsharded elements, and a bucket at half.",
        "max_live_parameters",
    )
    stage3_max_reuse_distance: Size | None = works(
        None,
        "Weights that are needed again within this many elements are not gathered again. Unset, "
        "only those that the next pass starts with; 0, none.",
        "max_reuse_distance",
    )
    stage3_gather_16bit_weights_on_model_save: Flag = works(
        False,
        "Let `save_16bit_model` gather the weights at stage 3.",
        "gather_16bit_weights_on_model_save",
        "stage3_gather_fp16_weights_on_model_save",
    )
    zero_hpz_partition_size: GroupSize = works(
        1, "Above 1, shard weights within groups of this many ranks and replicate across them."
    )
    mics_shard_size: Integer = works(
        -1, "Above 0, shard all state within groups of this many ranks, and average across them."
    )
    offload_optimizer: OptimizerOffloadConfig = works(
        OptimizerOffloadConfig(), "Where the optimizer state lives, at stages 1 to 3."
    )
    offload_param: ParameterOffloadConfig = works(
        ParameterOffloadConfig(), "Where the weight shards live, at stage 3."
    )
    sub_group_size: Size = works(
        1_000_000_000, "On NVMe, most elements updated at once. A tile never exceeds 2^20."
    )
    zenflow: ZenFlowConfig | None = works(
        None, "Update important columns on the device, and the rest on the host every few steps."
    )
    cpu_offload: Flag = works(False, 'Older form of `offload_optimizer.device: "cpu"`.')
    cpu_offload_param: Flag = works(
        False, 'Older form of `offload_param.device: "cpu"`.', "cpu_offload_params"
    )
    cpu_offload_use_pin_memory: Flag | None = works(None, "Older form of `pin_memory`, for both.")

    contiguous_gradients: Flag | None = hint("Gradients always go into flat buckets.")
    reduce_scatter: Flag | None = hint("The stage decides how gradients are reduced.")
    use_multi_rank_bucket_allreduce: Flag | None = hint("A bucket always spans all its ranks.")
    allgather_partitions: Flag | None = hint("Updated weights are always all-gathered.")
    round_robin_gradients: Flag | None = hint("Every bucket is cut evenly across ranks.")
    stage3_module_granularity_threshold: Size | None = hint(
        _BY_BLOCK, "module_granularity_threshold"
    )
    stage3_use_all_reduce_for_fetch_params: Flag | None = hint(
        _BY_BLOCK, "use_all_reduce_for_fetch_params"
    )
    stage3_allgather_sequential: Flag | None = hint(_BY_BLOCK, "allgather_sequential")
    grad_hooks: Flag | None = hint("Gradients are always taken as they arrive.")
    parameter_alignment: Flag | None = hint("zerocore chooses the layout of its buckets.")
    retain_gpu_grad_partition_until_step: Flag | None = hint("Each gradient shard has one home.")
    reflow: SwitchedByPresence | None = hint("Offload runs its ordinary update.", warns=True)
    leaf_module: Switch | None = hint("Ranks may run different modules without being marked.")
    memory_efficient_linear: Flag | None = hint("Unsharded weights are not kept for backward.")
    override_module_apply: Flag | None = hint("It is a workaround inside DeepSpeed's `zero.Init`.")
    load_from_fp32_weights: Flag | None = hint(_ONE_FORMAT)
    elastic_checkpoint: Flag | None = hint(_ONE_FORMAT)
    pipeline_loading_checkpoint: Flag | None = hint(_ONE_FORMAT)
    legacy_stage1: Flag | None = hint("All stages share one implementation.")
    log_trace_cache_warnings: Flag | None = hint("A change in module order is no fault here.")
    enable_sanity_checks: Flag | None = hint("Ranks always check that they agree.")
    save_muon_momentum_buffer_in_memory: Flag | None = hint("It lives where all state does.")
    mics_hierarchical_params_gather: Flag | None = hint("NCCL chooses the levels of an all-gather.")

    zero_quantized_weights: Flag = refused(_QUANTIZED)
    zero_quantized_nontrainable_weights: Flag = refused(_QUANTIZED)
    zero_quantized_gradients: Flag = refused(_QUANTIZED)
    zeropp_loco_param: SwitchedByPresence = refused(_QUANTIZED)
