"""Which accelerator this process uses."""

import os

from zerocore.accelerator.cpu import CpuAccelerator
from zerocore.accelerator.cuda import CudaAccelerator
from zerocore.accelerator.interface import Accelerator
from zerocore.errors import ConfigError

VARIABLES = ("ZEROCORE_ACCELERATOR", "DS_ACCELERATOR")
_IN_ORDER_OF_PREFERENCE = (CudaAccelerator, CpuAccelerator)

_current: Accelerator | None = None


def get_accelerator() -> Accelerator:
    """The accelerator that the environment names, or else the best one present."""
    global _current
    if _current is None:
        _current = choose_accelerator()
    return _current


def set_accelerator(accelerator: Accelerator) -> None:
    """Replace the process's accelerator. Call it before any engine exists."""
    global _current
    _current = accelerator


def choose_accelerator() -> Accelerator:
    """Decide afresh from the environment and the machine, without making a device context."""
    known = {kind.name: kind() for kind in _IN_ORDER_OF_PREFERENCE}
    variable = next(filter(os.environ.get, VARIABLES), None)
    if variable is None:
        return next(accelerator for accelerator in known.values() if accelerator.is_available())

    value = os.environ[variable]
    accelerator = known.get(value.strip().lower())
    if accelerator is None:
        raise ConfigError(
            f"{variable}={value} names no accelerator that zerocore has. "
            f"Set it to {' or '.join(known)}, or unset it to have one detected."
        )
    if not accelerator.is_available():
        raise ConfigError(
            f"{variable}={value}, but torch sees no such device. Check the driver, "
            f"CUDA_VISIBLE_DEVICES and torch's build, or unset {variable} to train on the CPU."
        )
    return accelerator
