"""The few lines that say, at the start, what is in effect."""

from zerocore import __version__
from zerocore.engine.engine import Engine
from zerocore.optim.adapter import TorchAdapter
from zerocore.zero.offload import host_bytes


def describe(engine: Engine) -> list[str]:
    """The job, the model, the batch and the optimizer, a line each."""
    model, batch = engine.sharded, engine.batch_sizes
    total = sum(entry.shape.numel() for entry in model.entries)
    trained = sum(entry.shape.numel() for entry in model.entries if entry.is_trained)
    job = f"{__version__}: stage {model.stage} on {engine.dp_world_size} x {model.device.type}"
    if engine.dp_world_size > 1:
        job += f", over {model.transport_name}"
    lines = [
        f"{job}; {_precision(engine)}",
        f"model: {total:,} parameters, {trained:,} trained, in {len(model.weights)} bucket(s)",
    ]
    if on_host := host_bytes([weights.plan for weights in model.weights]):
        lines.append(f"offload: {on_host / 2**30:.2f} GiB of host memory per rank")
    if engine.recomputation.summary:
        lines.append(engine.recomputation.summary)
    if engine.optimizer is None:
        return [*lines, "no optimizer: evaluation only"]

    limit = engine.gradient_clipping()
    clipping = f"clipping at {limit:g}" if limit else "no clipping"
    source = engine.optimizer.optimizer
    name = type(source).__name__
    if not isinstance(engine.shard_optimizer, TorchAdapter):
        name = f"fused Adam{'W' if source.defaults['decoupled_weight_decay'] else ''}"
    if engine.settings.zero_optimization.zenflow is not None:
        name += " under ZenFlow"
    schedule = type(engine.lr_scheduler).__name__ if engine.lr_scheduler else "no schedule"
    return [
        *lines,
        f"batch: {batch.total} = {batch.micro} per rank x {batch.accumulation_steps} "
        f"micro-batch(es) x {engine.dp_world_size} rank(s)",
        f"optimizer: {name}, {schedule}, {clipping}",
    ]


def _precision(engine: Engine) -> str:
    dtypes = {str(entry.dtype).removeprefix("torch.") for entry in engine.sharded.entries}
    text = f"{' and '.join(sorted(dtypes)) or 'no'} weights"
    if engine.settings.torch_autocast.enabled:
        text += " under autocast"
    scaler = engine.loss_scaler
    if scaler.is_active:
        text += f", {'dynamic' if scaler.dynamic else 'static'} loss scale {scaler.scale:g}"
    return text
