"""`plan`: whether a job fits, and what would make it fit."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from zerocore.accelerator import get_accelerator
from zerocore.config import (
    BatchSizes,
    Config,
    ConfigSource,
    load_config,
    read_config,
    resolve_batch_sizes,
)
from zerocore.config.loading import review_config
from zerocore.config.survey import Outcome
from zerocore.errors import UsageError
from zerocore.memory.adapters import with_adapters
from zerocore.memory.breakdown import show_size
from zerocore.memory.job import Job
from zerocore.memory.models import InputSource, ModelSource, load_model, read_inputs
from zerocore.memory.optimizers import OptimizerSource, try_optimizer
from zerocore.memory.parallel import first_mesh, own_layers
from zerocore.memory.remedies import (
    Limits,
    advise_sequence_parallelism,
    checked,
    find_remedies,
    largest_micro_batch,
)
from zerocore.memory.report import Plan
from zerocore.memory.tracing import Loss, Trace
from zerocore.optim.adam import is_fusable
from zerocore.torch_internals import DataDependentOutputException, DynamicOutputShapeException
from zerocore.zero.stage3.sharded_param import full_shape
from zerocore.zero.store import state_name

_GPU_RESERVE = 0.1  # The share of a GPU that is left for what a plan cannot see.
_SIZING_KEYS = ("fp16.enabled", "bf16.enabled", "zero_optimization.", "gradient_accumulation")


def plan(
    model: ModelSource,
    inputs: Mapping[str, InputSource] | Sequence[Any] = (),
    config: ConfigSource | None = None,
    *,
    ranks: int = 1,
    device_memory: int | str | None = None,
    ranks_per_host: int | None = None,
    host_memory: int | str | None = None,
    micro_batch: int | None = None,
    device: str | None = None,
    reserve: int | str | None = None,
    attention: str | None = None,
    loss: Loss | None = None,
    lora: int | None = None,
    load_in_4bit: bool = False,
    optimizer: OptimizerSource | None = None,
) -> Plan:
    """Predict a training job's peak memory, without a GPU and without allocating its weights.

    `model` is a Hugging Face name or folder, "module:factory", a factory or a module. `inputs` has
    one sample's shapes, by keyword or in order. Sizes are bytes, or texts such as "16GiB". `device`
    is "gpu" or "cpu", by default this machine's. `loss` makes the loss from forward's result.
    `lora` is the adapters' rank. `optimizer` overrides the config's.
    """
    ranks_per_host = ranks if ranks_per_host is None else ranks_per_host
    _check_arguments(ranks, ranks_per_host, micro_batch, device)
    on_gpu = device == "gpu" if device else get_accelerator().name != "cpu"
    limits = _read_limits(device_memory, host_memory, reserve, on_gpu)
    given = _with_micro_batch(read_config({} if config is None else config), micro_batch)
    settings = load_config(given)
    mesh = first_mesh(ranks, settings)
    counted = len(mesh.batch), mesh.tensor_parallel_size
    batch = resolve_batch_sizes(settings, *counted)
    module = with_adapters(load_model(model, attention), lora, load_in_4bit)
    module = own_layers(module, mesh.tensor_parallel_size)
    place, trial = (ranks, ranks_per_host, on_gpu), try_optimizer(optimizer, settings)
    job = Job(module, read_inputs(inputs, module), loss, batch.micro, *place, trial)

    peak = job.floor(settings)
    traced, trace_error = _try_trace(job, settings)
    if traced:
        peak = job.peak(settings, batch)
    fits = limits.admit(peak) if limits else None
    largest, remedies, largest_after, advice = None, [], None, None
    if limits and traced:
        largest = largest_micro_batch(job, settings, batch, limits)
        remedies = [] if fits else find_remedies(job, given, settings, batch, limits)
        advice = None if fits else advise_sequence_parallelism(job, settings, batch, limits)
        if remedies:
            best = checked(remedies[0].config)
            largest_after = largest_micro_batch(
                job, best, resolve_batch_sizes(best, *counted), limits
            )
    elif fits:
        fits = None
    return Plan(
        job=_describe(job, settings, batch),
        device=peak.device,
        host=peak.host,
        disk=peak.disk,
        peak_phase=peak.phase,
        activations_after_forward=traced.after_forward if traced else None,
        trace_error=trace_error,
        usable_device_memory=limits.device if limits else None,
        host_memory=limits.host if limits else None,
        fits=fits,
        largest_micro_batch=largest,
        remedies=remedies,
        largest_micro_batch_after_remedy=largest_after,
        config=given if fits else remedies[0].config if remedies else None,
        notes=[*filter(None, [advice]), *_notes(job, given, settings, traced, optimizer is None)],
    )


def _check_arguments(ranks: int, per_host: int, micro_batch: int | None, device: Any) -> None:
    if not 1 <= per_host <= ranks:
        raise UsageError(
            f"There cannot be {ranks} rank(s) with {per_host} on each host. Use 1 or more ranks, "
            "and at most that many on a host."
        )
    if micro_batch is not None and micro_batch < 1:
        raise UsageError(f"The micro-batch is {micro_batch}. Use 1 or more.")
    if device not in (None, "gpu", "cpu"):
        raise UsageError(f'The device is {device!r}. Use "gpu" or "cpu".')


def _read_limits(device: Any, host: Any, reserve: Any, on_gpu: bool) -> Limits | None:
    if device is None:
        if host is not None or reserve is not None:
            raise UsageError("A verdict needs the device's memory size too, such as 16GiB.")
        return None
    size = _read_size(device)
    spare = int(size * _GPU_RESERVE * on_gpu) if reserve is None else _read_size(reserve)
    if spare >= size:
        raise UsageError(f"A device of {device} has nothing left to use. Give a larger size.")
    return Limits(size - spare, None if host is None else _read_size(host))


def _read_size(size: int | str) -> int:
    problem = UsageError(f"{size!r} is not a memory size. Give one with its unit, such as 16GiB.")
    try:
        value = int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise problem from None
    if 0 < value < 1024:  # Gigabytes were meant.
        raise problem
    return value


def _with_micro_batch(given: dict[str, Any], micro_batch: int | None) -> dict[str, Any]:
    """The config with this micro-batch, or with 1 if it leaves its batch open."""
    config = load_config(given)
    if micro_batch is None and (config.train_batch_size or config.train_micro_batch_size_per_gpu):
        return given
    given = {**given, "train_micro_batch_size_per_gpu": micro_batch or 1}
    if config.train_batch_size and config.gradient_accumulation_steps:
        del given["gradient_accumulation_steps"]  # It follows from the global batch, which stays.
    return given


def _try_trace(job: Job, config: Config) -> tuple[Trace | None, str | None]:
    if not job.inputs:
        return None, "no input shapes were given."
    try:
        return job.trace(config, job.micro_batch), None
    except Exception as error:  # The model's own code may raise anything.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if isinstance(error, DataDependentOutputException | DynamicOutputShapeException):
            reason = f"it depends on the values in a tensor ({error.func})"
        libraries = (Path(torch.__file__).parent, Path(__file__).parent)
        places = [
            f" at {Path(frame.filename).name}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if not any(map(Path(frame.filename).is_relative_to, libraries))
        ]
        return None, f"the model cannot be traced{''.join(places[-1:])}: {reason.rstrip('.')}."


def _describe(job: Job, config: Config, batch: BatchSizes) -> str:
    zero, planned = config.zero_optimization, job.state(config).planned
    infos, name = planned.infos, state_name("exp_avg")
    moments = {buffers[name].dtype for buffers in planned.buckets.values() if name in buffers}
    dtypes = sorted({str(info.dtype).removeprefix("torch.") for info in infos})
    tensor_size = config.tensor_parallel.autotp_size
    switches = {
        "optimizer offload": zero.offload_optimizer.device == "cpu",
        "parameter offload": zero.offload_param.device == "cpu",
        "optimizer on NVMe": zero.offload_optimizer.device == "nvme",
        "parameters on NVMe": zero.offload_param.device == "nvme",
        "activation checkpointing": config.activation_checkpointing.enabled,
        "tiling": bool(config.sequence_tile_size),
        f"1/{config.sequence_parallel_size} of each sequence": config.sequence_parallel_size > 1,
        f"1/{tensor_size} of each layer": tensor_size > 1,
        "8-bit moments": torch.int8 in moments,
        "bf16 moments": torch.bfloat16 in moments,
    }
    settings = [f"stage {zero.stage}", *(name for name, is_on in switches.items() if is_on)]
    total = sum(info.shape.numel() for info in infos)
    trained = sum(info.shape.numel() for info in infos if info.is_trained)
    share = f"{trained:,} of them trained, " if trained < total else ""
    return (
        f"{type(job.model).__name__}: {total:,} parameters in {' and '.join(dtypes)}, {share}"
        f"on {job.ranks} x {'GPU' if job.on_gpu else 'CPU'} "
        f"({job.ranks_per_host} per host)\n{', '.join(settings)}; "
        f"{batch.accumulation_steps} micro-batch(es) of {batch.micro}"
    )


def _notes(
    job: Job, given: dict[str, Any], config: Config, traced: Trace | None, asks_config: bool
) -> Iterator[str]:
    yield (
        "Not counted: the CUDA context, fragmentation, the workspaces of kernels and of NCCL or "
        "gloo, and the data loader."
    )
    if not job.on_gpu:
        yield (
            "This is for CPU ranks, whose attention and dropout keep more than a GPU's. "
            'For GPUs, set the device to "gpu".'
        )
    whole = sum(full_shape(p).numel() * p.dtype.itemsize for p in job.model.parameters())
    yield (
        f"Building the model outside zero.Init takes {show_size(whole * job.ranks_per_host)} on "
        "each host, until `initialize`."
    )
    if traced and not traced.has_loss:
        yield (
            "Forward returns no loss, so the loss's tensors are not counted. Give labels among "
            "the inputs, or pass `loss`."
        )
    elif traced and traced.output_bytes:
        yield f"A script that keeps forward's outputs needs {show_size(traced.output_bytes)} more."
    if asks_config and config.optimizer is None:
        yield "The config names no optimizer, so Adam is assumed."
    elif not is_fusable(optimizer := job.trial.optimizer):
        yield f"The temporaries of {type(optimizer).__name__}'s step are not counted."
    if config.zero_optimization.zenflow is not None:
        yield "The temporaries of ZenFlow's step and copies, each up to a bucket, are not counted."
    findings = review_config(given).findings.items()
    automatic = [".".join(path) for path, found in findings if found.outcome is Outcome.AUTO]
    if automatic := [key for key in automatic if key.startswith(_SIZING_KEYS)]:
        yield f'These are "auto", and were planned at their defaults: {", ".join(automatic)}.'
