"""Labels and clocks for the parts of a step."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, get_args

import torch

from zerocore.accelerator import Event, get_accelerator
from zerocore.torch_internals import is_profiling

Phase = Literal["forward", "backward", "communication", "optimizer"]

_UNOBSERVED = nullcontext()


class Clock:
    """Adds up this process's time by its innermost phase, while it has users.

    It reads events on the device's stream, so timing does not make the host wait for the device.
    """

    def __init__(self) -> None:
        self.users = 0
        self._open: list[Phase] = []
        self._milliseconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._marks: deque[tuple[Event, Phase | None]] = deque()  # With the phase that follows.

    @contextmanager
    def timing(self, name: Phase) -> Iterator[None]:
        """A block whose time goes to `name`, apart from that of the blocks inside it."""
        self._open.append(name)
        self._mark()
        try:
            yield
        finally:
            self._open.pop()
            self._mark()

    def read(self) -> dict[Phase, float]:
        """Milliseconds so far. It waits for the device."""
        if self._marks:
            self._marks[-1][0].synchronize()
        self._add_finished_spans()
        return self._milliseconds.copy()

    def _mark(self) -> None:
        event = get_accelerator().Event(enable_timing=True)
        event.record()
        self._marks.append((event, self._open[-1] if self._open else None))
        self._add_finished_spans()

    def _add_finished_spans(self) -> None:
        while len(self._marks) > 1 and self._marks[1][0].query():
            start, name = self._marks.popleft()
            if name is not None:
                self._milliseconds[name] += start.elapsed_time(self._marks[0][0])


clock = Clock()


def phase(name: Phase) -> AbstractContextManager[None]:
    """A block that belongs to this phase. Communication nests in the others, and in itself."""
    if (
        not (clock.users or is_profiling())
        or threading.current_thread().name == "zerocore-responder"
    ):
        return _UNOBSERVED
    return _observed(name)


@contextmanager
def _observed(name: Phase) -> Iterator[None]:
    label = torch.profiler.record_function(f"zerocore.{name}") if is_profiling() else _UNOBSERVED
    with label, clock.timing(name) if clock.users else _UNOBSERVED:
        yield
