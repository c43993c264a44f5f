"""What only several keys together decide, checked once each key is valid alone."""

from collections.abc import Iterator

from zerocore.config.keys import Section
from zerocore.config.root import Config
from zerocore.config.survey import Outcome, Survey

# Each offload section, with its older switch and the first stage that has such state to move.
_OFFLOADS = (("offload_optimizer", "cpu_offload", 1), ("offload_param", "cpu_offload_param", 3))
_WARMUP_TYPES = (None, "log", "linear")
BF16_STATE_KEYS = ("bf16_master_weights_and_grads", "bf16_optimizer_states")


def apply_rules(config: Config, survey: Survey) -> Config:
    """The config as the engine should see it. Conflicts and idle keys go into the survey."""
    config = _settle_bf16(_settle_offload(config, survey), survey)
    _note_missed_hints(config, (), survey)
    for name, section in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        if section is not None and section.canonical_type(section.type) is None:
            survey.judge((name, "type"), Outcome.UNKNOWN, section.obstacles()["type"])
    if config.scheduler and config.scheduler.params.get("warmup_type") not in _WARMUP_TYPES:
        text = 'It is neither "log" nor "linear", so "log" is used.'
        survey.judge(("scheduler", "params", "warmup_type"), Outcome.NO_EFFECT, text)
        del config.scheduler.params["warmup_type"]
    for path, text in _conflicts(config):
        survey.judge(tuple(path.split(".")), Outcome.INVALID, text)
    return config


def _settle_offload(config: Config, survey: Survey) -> Config:
    """Fold the older switches into the offload sections, and switch off what the stage lacks."""
    zero = config.zero_optimization
    settled: dict[str, object] = {}
    for name, old_switch, first_stage in _OFFLOADS:
        offload = getattr(zero, name)
        device_path = ("zero_optimization", name, "device")
        if getattr(zero, old_switch):
            if "device" in offload.model_fields_set and offload.device != "cpu":
                text = f"It contradicts zero_optimization.{old_switch}. Keep only one."
                survey.judge(device_path, Outcome.INVALID, text)
                continue
            offload = offload.model_copy(update={"device": "cpu"})
        if zero.cpu_offload_use_pin_memory is not None:
            offload = offload.model_copy(update={"pin_memory": zero.cpu_offload_use_pin_memory})
        if offload.device != "none" and zero.stage < first_stage:
            text = f"No effect at stage {zero.stage}: this offload starts at stage {first_stage}."
            survey.judge(device_path, Outcome.NO_EFFECT, text, offload.device)
            offload = offload.model_copy(update={"device": "none"})
        if offload.device == "nvme" and zero.zenflow is not None:
            text = 'It acts as "cpu", since ZenFlow works on its state in host memory.'
            survey.judge(device_path, Outcome.NO_EFFECT, text, offload.device)
            offload = offload.model_copy(update={"device": "cpu"})
        if offload.device == "nvme" and not offload.nvme_path:
            text = 'The device "nvme" needs it. Name a folder on a local disk.'
            survey.judge(("zero_optimization", name, "nvme_path"), Outcome.INVALID, text)
        settled |= {name: offload, old_switch: False}
    zero = zero.model_copy(update={**settled, "cpu_offload_use_pin_memory": None})
    return config.model_copy(update={"zero_optimization": zero})


def _settle_bf16(config: Config, survey: Survey) -> Config:
    """Switch off the keys that only training in bf16 has."""
    if config.bf16.enabled:
        return config
    idle = [name for name in BF16_STATE_KEYS if getattr(config.bf16, name)]
    for name in idle:
        survey.judge(("bf16", name), Outcome.NO_EFFECT, "No effect, since bf16.enabled is false.")
    bf16 = config.bf16.model_copy(update=dict.fromkeys(idle, False))
    return config.model_copy(update={"bf16": bf16})


def _note_missed_hints(section: Section, path: tuple[str, ...], survey: Survey) -> None:
    for name, value in section:
        key = section.key(name)
        if isinstance(value, Section):
            _note_missed_hints(value, (*path, name), survey)
        elif key.warns and value:
            survey.judge((*path, name), Outcome.NO_EFFECT, f"No effect. {key.text}")


def _conflicts(config: Config) -> Iterator[tuple[str, str]]:
    zero = config.zero_optimization
    if config.fp16.enabled and config.bf16.enabled:
        yield "bf16.enabled", "fp16.enabled is true as well. Enable only one."
    for name in ("loss_scale_window", "min_loss_scale"):
        if config.fp16.enabled and not config.fp16.loss_scale and not getattr(config.fp16, name):
            yield f"fp16.{name}", "A dynamic loss scale needs a number above 0."
    weights = "float16" if config.fp16.enabled else "bfloat16" if config.bf16.enabled else "float32"
    if config.data_types.param_dtype not in (None, weights):
        yield "data_types.param_dtype", f"The fp16 and bf16 sections select {weights}. Remove it."
    if not zero.compute_grad_norm and config.gradient_clipping:
        yield (
            "zero_optimization.compute_grad_norm",
            f"Clipping at {config.gradient_clipping} needs the norm. Set gradient_clipping to 0.",
        )
    if zero.zenflow is None:
        return
    if zero.offload_optimizer.device != "cpu":
        yield (
            "zero_optimization.zenflow",
            'ZenFlow needs stage 1, 2 or 3 with offload_optimizer.device set to "cpu".',
        )
    if zero.mics_shard_size > 0:
        yield "zero_optimization.mics_shard_size", "ZenFlow cannot use it. Remove one of the two."
    if config.optimizer and config.optimizer.type not in ("Adam", "AdamW"):
        yield "optimizer.type", 'ZenFlow needs "Adam" or "AdamW".'
    if config.data_types.optimizer_state_dtype not in (None, "float32"):
        yield "data_types.optimizer_state_dtype", "ZenFlow needs fp32 state. Remove one of the two."
    selection, window = zero.zenflow.select_interval, zero.zenflow.update_interval
    counts_steps = zero.zenflow.select_strategy == "step"
    if counts_steps and selection != "auto" and window != "auto" and selection < window:
        yield (
            "zero_optimization.zenflow.select_interval",
            f"Use at least update_interval, which is {window}.",
        )
