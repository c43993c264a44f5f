"""DeepSpeed's optimizer wrappers, for `isinstance`. Here one class serves every stage."""

from collections.abc import Callable
from typing import Any

from zerocore.config import Config
from zerocore.errors import UnsupportedError
from zerocore.optim.engine_optimizer import EngineOptimizer


class _Wrapper(type):
    """Its instances are the returned optimizers of the configs for which DeepSpeed picks it."""

    fits: Callable[[int, Config], bool]

    def __instancecheck__(cls, instance: Any) -> bool:
        if not isinstance(instance, EngineOptimizer):
            return False
        return cls.fits(instance._model.stage, instance._model.config)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(
            f"In this job `deepspeed` is zerocore, where {cls.__name__} cannot be made by hand. "
            "Pass the optimizer to `initialize`."
        )


def _wrapper(name: str, fits: Callable[[int, Config], bool]) -> type:
    return _Wrapper(name, (), {"fits": fits})


ZeROOptimizer = _wrapper("ZeROOptimizer", lambda stage, _: stage > 0)
DeepSpeedZeroOptimizer = _wrapper("DeepSpeedZeroOptimizer", lambda stage, _: stage in (1, 2))
DeepSpeedZeroOptimizer_Stage3 = _wrapper(
    "DeepSpeedZeroOptimizer_Stage3", lambda stage, _: stage == 3
)
BF16_Optimizer = _wrapper("BF16_Optimizer", lambda stage, config: not stage and config.bf16.enabled)
FP16_Optimizer = _wrapper("FP16_Optimizer", lambda stage, config: not stage and config.fp16.enabled)
