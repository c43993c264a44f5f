"""Counting this process's collectives, for `comms_logger`."""

import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from zerocore.accelerator import Event, get_accelerator
from zerocore.config.sections import CommsLoggerConfig
from zerocore.log import is_first_rank, logger

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclasses.dataclass
class Tally:
    """Of the collectives of one kind and size."""

    count: int = 0
    #: For which the stream was held up. A transfer that is hidden behind computation adds nothing.
    milliseconds: float = 0.0


class Traffic:
    """Timing reads events on the device's stream, and so does not make the host wait."""

    def __init__(self) -> None:
        self.settings = CommsLoggerConfig.model_construct()
        self._tallies: dict[tuple[str, int], Tally] = {}
        self._unread: deque[tuple[Tally, Event, Event]] = deque()
        self._lock = threading.Lock()  # Against the responder.

    def count(self, name: str, size: int, is_chosen: bool = False) -> Tally | None:
        """Count a collective on a buffer of `size` bytes, if the settings ask for it."""
        settings = self.settings
        if not (settings.enabled and (is_chosen or settings.prof_all or name in settings.prof_ops)):
            return None
        if settings.verbose and is_first_rank():
            logger.info("%s of %s bytes", name, f"{size:,}")
        with self._lock:
            tally = self._tallies.setdefault((name, size), Tally())
            tally.count += 1
        return tally

    @contextmanager
    def timing(self, tally: Tally) -> Iterator[None]:
        """A block that launches a collective, or waits for it."""
        start, end = (get_accelerator().Event(enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._unread.append((tally, start, end))
        self._add_spans(wait=False)

    def read(self) -> dict[tuple[str, int], Tally]:
        """The tallies by name and size. It waits for the device."""
        self._add_spans(wait=True)
        with self._lock:
            return {key: dataclasses.replace(self._tallies[key]) for key in sorted(self._tallies)}

    def reset(self) -> None:
        with self._lock:
            self._tallies.clear()

    def _add_spans(self, wait: bool) -> None:
        with self._lock:
            while self._unread and (wait or self._unread[0][2].query()):
                tally, start, end = self._unread.popleft()
                end.synchronize()
                tally.milliseconds += start.elapsed_time(end)


traffic = Traffic()
_thread = threading.local()


@dataclasses.dataclass
class _TimedWork:
    work: Any
    tally: Tally

    def wait(self) -> object:
        with traffic.timing(self.tally):
            return self.work.wait()


def counted(method: Method) -> Method:
    """For a collective of a transport. Those that it calls in turn are not counted again."""

    @functools.wraps(method)
    def launch(group: Any, buffer: Any, *args: Any, **kwargs: Any) -> Any:
        tally = None
        if traffic.settings.enabled and not (group.is_alone or getattr(_thread, "is_in", False)):
            tally = traffic.count(*_describe(method.__name__, group.size, buffer))
        if tally is None:
            return method(group, buffer, *args, **kwargs)
        _thread.is_in = True
        try:
            with traffic.timing(tally):
                handle = method(group, buffer, *args, **kwargs)
        finally:
            _thread.is_in = False
        if handle is None or handle.work is None:
            return handle
        return dataclasses.replace(handle, work=_TimedWork(handle.work, tally))

    return cast(Method, launch)


def _describe(method: str, ranks: int, buffer: Any) -> tuple[str, int]:
    """torch.distributed's name for the collective, and the bytes of its whole buffer."""
    if method == "reduce_scatter":
        name = "all_reduce" if buffer.is_replicated else "reduce_scatter_tensor"
        return name, buffer.bucket_numel * buffer.dtype.itemsize
    if method in ("all_gather", "all_gather_into"):
        return "all_gather_into_tensor", buffer.nbytes * (ranks if method == "all_gather" else 1)
    return method.replace("all_to_all", "all_to_all_single"), buffer.nbytes
