"""The config as DeepSpeed's objects. They read zerocore's checked one, and cannot be changed."""

import copy
from enum import Enum, IntEnum
from typing import Any, ClassVar

import torch.distributed as dist

from zerocore.config import BatchSizes, Config, load_config, read_config, resolve_batch_sizes
from zerocore.config.keys import Section
from zerocore.config.zero import OffloadConfig
from zerocore.errors import UsageError
from zerocore.parallel.mesh import count_batch_ranks
from zerocore.step.loss_scale import autocast_dtype

_MONITORS = ("csv_monitor", "tensorboard", "wandb")


class OffloadDeviceEnum(str, Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class ZeroStageEnum(IntEnum):
    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
    max_stage = 3


class _View:
    """A section, whose keys are attributes under each of their spellings."""

    _path: ClassVar[tuple[str, ...]] = ()
    _section: Any

    def __init__(self, **keys: Any) -> None:
        given = {name: _plain(value) for name, value in keys.items()}
        for name in reversed(self._path):
            given = {name: given}
        if len(self._path) == 2:  # Offload, of which stage 3 has both kinds.
            given["zero_optimization"]["stage"] = 3
        section: Any = load_config(given)
        for name in self._path:
            section = getattr(section, name)
        vars(self)["_section"] = section

    @classmethod
    def of(cls, section: Section) -> Any:
        view = cls.__new__(cls)
        vars(view)["_section"] = section
        return view

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._section.spellings():
            raise AttributeError(f"zerocore's {type(self).__name__} has no key {name!r}")
        value = getattr(self._section, self._section.spellings()[name])
        if isinstance(value, OffloadConfig) and value.device == "none":
            return None
        return _View.of(value) if isinstance(value, Section) else value

    def __setattr__(self, name: str, value: Any) -> None:
        raise UsageError(
            f"Setting {name} would have no effect on an engine. Change the config before "
            "`initialize`, or call a setter such as engine.set_train_batch_size."
        )

    def __repr__(self) -> str:
        return repr(self._section)

    def model_dump(self) -> dict[str, Any]:
        return self._section.model_dump(mode="json", exclude_none=True)

    dict = model_dump


def _view(name: str, *path: str) -> type[_View]:
    return type(name, (_View,), {"_path": path})


def _plain(value: Any) -> Any:
    if isinstance(value, _View):
        return value.model_dump()
    return value.value if isinstance(value, Enum) else value


DeepSpeedZeroConfig = _view("DeepSpeedZeroConfig", "zero_optimization")
DeepSpeedZeroOffloadOptimizerConfig = _view(
    "DeepSpeedZeroOffloadOptimizerConfig", "zero_optimization", "offload_optimizer"
)
DeepSpeedZeroOffloadParamConfig = _view(
    "DeepSpeedZeroOffloadParamConfig", "zero_optimization", "offload_param"
)
CSVConfig = _view("CSVConfig", "csv_monitor")
TensorBoardConfig = _view("TensorBoardConfig", "tensorboard")
WandbConfig = _view("WandbConfig", "wandb")


class DeepSpeedMonitorConfig(_View):
    """The monitors' sections."""

    @property
    def enabled(self) -> bool:
        return any(getattr(self._section, name).enabled for name in _MONITORS)


def get_monitor_config(param_dict: dict[str, Any]) -> DeepSpeedMonitorConfig:
    return DeepSpeedMonitorConfig(**{k: v for k, v in param_dict.items() if k in _MONITORS})


class DeepSpeedConfig(_View):
    """The top-level keys, the resolved batch sizes, and DeepSpeed's names for the sections."""

    def __init__(self, config: Any, mpu: Any = None, mesh_device: Any = None) -> None:
        settings, size = load_config(config), count_batch_ranks(mpu) if dist.is_initialized() else 1
        self._fill(settings, read_config(config), resolve_batch_sizes(settings, size))

    @staticmethod
    def of_engine(engine: Any) -> "DeepSpeedConfig":
        config = DeepSpeedConfig.__new__(DeepSpeedConfig)
        config._fill(engine.settings, engine.config, engine.train_state.batch_sizes)
        return config

    def _fill(self, settings: Config, given: dict[str, Any], sizes: BatchSizes) -> None:
        zero, optimizer, scheduler = (
            settings.zero_optimization,
            settings.optimizer,
            settings.scheduler,
        )
        vars(self).update(
            _section=settings,
            _param_dict=given,
            global_rank=dist.get_rank() if dist.is_initialized() else 0,
            world_size=sizes.total // (sizes.micro * sizes.accumulation_steps),
            train_batch_size=sizes.total,
            train_micro_batch_size_per_gpu=sizes.micro,
            gradient_accumulation_steps=sizes.accumulation_steps,
            optimizer_name=optimizer and optimizer.type.lower(),
            optimizer_params=optimizer and copy.copy(optimizer.params),
            scheduler_name=scheduler and scheduler.type,
            scheduler_params=scheduler and copy.copy(scheduler.params),
            zero_config=DeepSpeedZeroConfig.of(zero),
            zero_enabled=zero.stage > 0,
            zero_optimization_stage=zero.stage,
            float16_config=_View.of(settings.fp16),
            fp16_enabled=settings.fp16.enabled,
            bfloat16_config=_View.of(settings.bf16),
            bfloat16_enabled=settings.bf16.enabled,
            torch_autocast_enabled=settings.torch_autocast.enabled,
            torch_autocast_dtype=autocast_dtype(settings),
            activation_checkpointing_config=_View.of(settings.activation_checkpointing),
            flops_profiler_config=_View.of(settings.flops_profiler),
            monitor_config=DeepSpeedMonitorConfig.of(settings),
            load_universal_checkpoint=bool(settings.checkpoint.load_universal),
            use_node_local_storage=settings.checkpoint.use_node_local_storage,
        )
