"""Memory use of a running engine, and what to say when it runs out."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.config import Config
from zerocore.memory.breakdown import Breakdown, show_size, show_table
from zerocore.optim.adam import can_quantize_state
from zerocore.recompute.replay import host_storages
from zerocore.torch_internals import as_plain_tensors, get_grad
from zerocore.zero.model import ShardedModel
from zerocore.zero.store import Category, Tier

_HEADING = "zerocore: out of memory in"


@dataclass(frozen=True)
class MemoryReport:
    """What one rank holds. The device's activations are all else that its allocator counts."""

    device: Breakdown
    host: Breakdown
    device_peak: int  # Since the start, or the last `reset_peak_memory_stats`.
    disk: Breakdown = Breakdown()  # noqa: RUF009

    def to_dict(self) -> dict[str, Any]:
        device, host = self.device.to_dict(), self.host.to_dict()
        disk = {"disk": self.disk.to_dict()} if self.disk.total else {}
        return {"device": device, "host": host, **disk, "device_peak": self.device_peak}

    def __str__(self) -> str:
        disk = {"disk": self.disk} if self.disk.total else {}
        table = show_table({"device": self.device, "host": self.host, **disk})
        return (
            f"{table}\nActivations include all else that is on the device. Its peak so far is "
            f"{show_size(self.device_peak)}."
        )


def memory_report(model: ShardedModel) -> MemoryReport:
    """What this rank holds now. It involves no other rank."""
    device: Counter[str] = Counter()
    host: Counter[str] = Counter(activations=sum(each.nbytes() for each in host_storages))
    seen = set()
    with as_plain_tensors():
        for category, tier, tensor in _holdings(model):
            if tier is Tier.DISK:
                continue
            if tensor.layout == torch.strided and tensor.nbytes and tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                on_host = tier is Tier.HOST or tensor.device.type != model.device.type
                (host if on_host else device)[category] += tensor.nbytes

    accelerator = get_accelerator()
    # Where the CPU is the device, its count of allocated memory includes the host's share.
    known = device.total() + (host.total() if model.device.type == "cpu" else 0)
    device["activations"] = max(0, accelerator.memory_allocated() - known)
    disk: Counter[str] = Counter()
    for buffer, _ in (each for bucket in model.buckets for each in bucket.store.allocated()):
        disk[buffer.category] += buffer.nbytes * (buffer.tier is Tier.DISK)
    peak = accelerator.max_memory_allocated()
    return MemoryReport(Breakdown(**device), Breakdown(**host), peak, Breakdown(**disk))


@contextmanager
def explain_out_of_memory(model: ShardedModel, config: Config, call: str) -> Iterator[None]:
    """Add a breakdown and advice to an out-of-memory error, which stays the same object."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if (on_host or isinstance(error, torch.OutOfMemoryError)) and _HEADING not in str(error):
            call = "step" if call == "optimizer" else call
            report = memory_report(model)
            advice = _advise(report, model, config, call)
            if on_host and model.device.type != "cpu":
                advice = "It is the host that is full. Offload less or to NVMe, or use more hosts."
            # One argument, since libraries that retry with a smaller batch look for that.
            error.args = (
                f"{error}\n\n{_HEADING} {call} on rank {model.mesh.rank}, which holds:\n"
                f"{report}\n{advice} `zerocore plan` compares the options without a GPU.",
            )
        raise


def _holdings(model: ShardedModel) -> Iterator[tuple[Category, Tier, torch.Tensor]]:
    """Each tensor with its category and tier. An alias comes after the tensor that it is of."""
    for bucket in model.buckets:
        yield from ((each.category, each.tier, tensor) for each, tensor in bucket.store.allocated())
        yield from (("buffers", Tier.DEVICE, each) for each in bucket.unsharded_buffers())
    bucketed = {info for bucket in model.buckets for info in bucket.plan.infos}
    unbucketed = (info.parameter for info in model.infos if info not in bucketed)
    yield from (("weights", Tier.DEVICE, each) for each in (*unbucketed, *model.module.buffers()))

    for bucket in model.trained_buckets:
        waiting = (get_grad(info.parameter) for info in bucket.plan.infos)
        for gradient in (*waiting, bucket.local_grads.sum):
            if gradient is not None:
                yield "gradients", Tier.DEVICE, gradient
        if (arrival := bucket.grad_shard.downloads.arrival) is not None:
            yield "buffers", Tier.HOST, arrival
    yield from (("buffers", Tier.DEVICE, each) for each in model.reducer.buffers())
    if model.optimizer is not None:
        yield from model.optimizer.other_tensors()


def _advise(report: MemoryReport, model: ShardedModel, config: Config, call: str) -> str:
    """The next thing to try, aimed at whichever is larger: activations or model state."""
    zero, checkpointing = config.zero_optimization, config.activation_checkpointing
    for_activations = []
    if not checkpointing.enabled:
        for_activations.append('Set "activation_checkpointing": {"enabled": true}.')
    if config.train_micro_batch_size_per_gpu != 1:
        for_activations.append(
            "Halve train_micro_batch_size_per_gpu and double gradient_accumulation_steps."
        )

    for_state = []
    if zero.stage < 3 and len(model.mesh.shard) > 1:
        for_state.append(f"Set zero_optimization.stage to {max(zero.stage + 1, 2)}.")
    on_device = model.optimizer if model.optimizer_tier is Tier.DEVICE else None
    if on_device is not None and can_quantize_state(on_device.source, config):
        for_state.append('Set "data_types": {"optimizer_state_dtype": "int8"}.')
    if model.device.type != "cpu":
        if zero.offload_optimizer.device == "none":
            for_state.append('Set zero_optimization.offload_optimizer.device to "cpu", at stage 2.')
        elif zero.offload_param.device == "none":
            for_state.append('Set zero_optimization.offload_param.device to "cpu", at stage 3.')

    if call == "step":
        return [*for_state, "Use more ranks, or train fewer parameters."][0]
    if 2 * report.device.activations < report.device.total:
        return [*for_state, *for_activations, "Use more ranks, or train fewer parameters."][0]
    return [*for_activations, *for_state, "Use shorter or smaller samples."][0]
