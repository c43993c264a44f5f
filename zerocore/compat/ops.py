"""The op builders that zerocore has no op for, and the table of those that can be built."""

from typing import Any, ClassVar, NoReturn

from zerocore.errors import UnsupportedError
from zerocore.op_builder import OP_BUILDERS


class _Absent:
    NAME: ClassVar[str]

    def is_compatible(self, verbose: bool = False) -> bool:
        return False

    def load(self, verbose: bool = False) -> NoReturn:
        raise UnsupportedError(
            f"In this job `deepspeed` is zerocore, which has no {self.NAME} op, and needs none "
            "built. Remove the call."
        )


class AsyncIOBuilder(_Absent):
    NAME = "async_io"


class CPUAdagradBuilder(_Absent):
    NAME = "cpu_adagrad"


class FusedLambBuilder(_Absent):
    NAME = "fused_lamb"


def __getattr__(name: str) -> Any:
    if name != "compatible_ops":  # Made on request, since it asks the device.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    builders: list[Any] = [*_Absent.__subclasses__(), *OP_BUILDERS]
    return {each.NAME: each().is_compatible() for each in builders}
