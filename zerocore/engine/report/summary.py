"""The few lines that say, at the start, what is in effect."""

from zerocore import __version__
from zerocore.optim.adam import is_fusable
from zerocore.train_state import TrainState
from zerocore.zero.plan import disk_bytes, host_bytes


def describe(run: TrainState, recomputation: str | None) -> list[str]:
    """The job, the model, the batch and the optimizer, a line each."""
    model, batch = run.model, run.batch_sizes
    total = sum(info.shape.numel() for info in model.infos)
    trained = sum(info.shape.numel() for info in model.infos if info.is_trained)
    job = f"{__version__}: stage {model.stage} on {len(run.mesh.shard)} x {model.device.type}"
    if len(run.mesh.shard) > 1:
        job += f", over {model.collectives.name}"
    lines = [
        f"{job}; {_precision(run)}",
        f"model: {total:,} parameters, {trained:,} trained, in {len(model.buckets)} bucket(s)",
    ]
    if on_host := sum(host_bytes(bucket.store.declared) for bucket in model.buckets):
        lines.append(f"offload: {on_host / 2**30:.2f} GiB of host memory per rank")
    if on_disk := sum(disk_bytes(bucket.store.declared) for bucket in model.buckets):
        lines.append(f"offload: {on_disk / 2**30:.2f} GiB of NVMe per rank")
    sizes = {
        "sequence": run.mesh.sequence_parallel_size,
        "tensor": run.mesh.tensor_parallel_size,
        "groups with all state": len(run.mesh.shard) // run.mesh.optimizer_shards(run.config),
    }
    if parallel := [f"{name} {size}" for name, size in sizes.items() if size > 1]:
        lines.append(f"parallelism: {', '.join(parallel)}")
    if recomputation:
        lines.append(recomputation)
    if run.optimizer is None:
        return [*lines, "no optimizer: evaluation only"]

    limit = run.config.gradient_clipping
    clipping = f"clipping at {limit:g}" if limit else "no clipping"
    source = run.optimizer.source
    name = type(source).__name__
    if is_fusable(source):
        name = f"fused Adam{'W' if source.defaults['decoupled_weight_decay'] else ''}"
    if run.config.zero_optimization.zenflow is not None:
        name += " under ZenFlow"
    if run.lr_scheduler:
        name += f", {type(run.lr_scheduler).__name__}"
    elif any("initial_lr" in group for group in source.param_groups):  # torch's schedulers set it.
        name += ", the script's own schedule"
    return [
        *lines,
        f"batch: {batch.total} = {batch.micro} per rank x {batch.accumulation_steps} "
        f"micro-batch(es) x {len(run.mesh.batch)} rank(s)",
        f"optimizer: {name}, {clipping}",
    ]


def _precision(run: TrainState) -> str:
    dtypes = {str(info.dtype).removeprefix("torch.") for info in run.model.infos}
    text = f"{' and '.join(sorted(dtypes)) or 'no'} weights"
    if run.config.torch_autocast.enabled:
        text += " under autocast"
    scaler = run.loss_scaler
    if scaler.is_active:
        text += f", {'dynamic' if scaler.dynamic else 'static'} loss scale {scaler.scale:g}"
    return text
