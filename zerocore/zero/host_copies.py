"""Copies between the device and the host, on streams of their own."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event, Stream


class HostCopies:
    """Starts copies behind the work that is queued now, so that they overlap the work to come.

    Each returns an event. The device must wait for it before using a target, and the host before
    reading a target or changing a source.
    """

    def __init__(self) -> None:
        self._accelerator = get_accelerator()
        self._downward, self._upward = self._accelerator.Stream(), self._accelerator.Stream()

    def to_host(self, target: torch.Tensor, source: torch.Tensor, is_kept: bool = False) -> Event:
        """Start copying device memory to the host. `is_kept`: `source` outlives the event."""
        if not is_kept:
            self._accelerator.record_stream(source, self._downward)
        with self._on(self._downward):
            _start_copy(target, source)
        return self._downward.record_event()

    def to_device(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        """Start copying host memory to the device. Wait for the event before dropping `target`."""
        with self._on(self._upward):
            _start_copy(target, source)
        return self._upward.record_event()

    def among_downloads(self, source: torch.Tensor, ready: Event) -> AbstractContextManager[None]:
        """A block whose device work reads `source` after `ready`, and takes a download's turn."""
        self._accelerator.record_stream(source, self._downward)
        ready.wait(self._downward)
        return self._accelerator.stream(self._downward)

    def among_uploads(self) -> AbstractContextManager[None]:
        """A block whose device work takes its turn as an upload."""
        return self._on(self._upward)

    def behind_uploads(self) -> AbstractContextManager[None]:
        """A block whose device work waits for the uploads, without holding up other work."""
        return self._accelerator.stream(self._upward)

    def wait_for_uploads(self) -> None:
        """Block the host until it may change what the uploads were reading."""
        self._upward.synchronize()

    @contextmanager
    def _on(self, stream: Stream) -> Iterator[None]:
        stream.wait_stream(self._accelerator.current_stream())
        with self._accelerator.stream(stream):
            yield


@functools.cache
def host_copies() -> HostCopies:
    """This process's streams."""
    return HostCopies()


def _start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source, non_blocking=True)
