"""What a thread's stack says about where the script is. Reading it costs the script nothing."""

import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

# These may be on the stack while the script's own code is free to call the engine.
_NOT_THE_ENGINE = ("zerocore.cli.", "zerocore.data.", "zerocore.launcher.")
_PACKAGES, _STANDARD_LIBRARY = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


def is_in_engine(frame: FrameType | None) -> bool:
    """Whether one of the engine's functions has been called, and has yet to return."""
    modules = map(_module, _outwards(frame))
    return any(m.startswith("zerocore.") and not m.startswith(_NOT_THE_ENGINE) for m in modules)


def is_in_transport(frame: FrameType | None) -> bool:
    """Whether the code that is running is the engine's for reaching other ranks."""
    return frame is not None and _module(frame).startswith("zerocore.comm.")


def distributed_call(frame: FrameType | None) -> FrameType | None:
    """The frame of the function of torch.distributed's that is running, if any."""
    calls = [f for f in _outwards(frame) if _module(f) == "torch.distributed.distributed_c10d"]
    return calls[-1] if calls else None


def script_line(frame: FrameType | None) -> str:
    """Such as 'train.py:40', or 'train.py:40, in transformers/trainer.py:2500'."""
    library = ""
    for each in _outwards(frame):
        file = Path(each.f_code.co_filename)
        if _module(each).partition(".")[0] in ("torch", "zerocore") or file.name.startswith(
            "<frozen"
        ):
            continue
        if file.is_relative_to(_PACKAGES):
            library = library or f"{file.relative_to(_PACKAGES)}:{each.f_lineno}"
        elif not file.is_relative_to(_STANDARD_LIBRARY):
            return f"{file}:{each.f_lineno}" + f", in {library}" * bool(library)
    return library or "an unknown line"


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    return (each for each, _ in traceback.walk_stack(frame)) if frame else iter(())


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
