"""Streaming a bucket's gradients to an offloaded gradient shard, beside backward.

Note [Downloads]
----------------
Autograd's thread only queues a copy. A first gradient of the shard's dtype lands in the shard. Any
other lands in the bucket's *arrival* buffer, and a thread of the host's adds it from there. Neither
side's memory grows when the host runs ahead of the device:

- The source stays referenced for a few buckets, and then the stream, not the host, waits for its
  copy. With `record_stream` the allocator could reuse none of them until the device caught up.
- A bucket has one arrival buffer. So backward is held up only if it is a whole micro-batch ahead
  of the adding.
"""

import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.op_builder import ops_for
from zerocore.zero.host_copies import host_copies


class Downloads:
    """One bucket's; see Note [Downloads]."""

    def __init__(self, is_pinned: bool) -> None:
        self.arrival: torch.Tensor | None = None
        self._is_pinned = is_pinned
        self._copied: Event | None = None
        self._source: torch.Tensor | None = None
        self._adding: Future[None] | None = None

    def start(self, shard: torch.Tensor, gradient: torch.Tensor, overwrite: bool) -> None:
        """Start adding a gradient on the device to the shard on the host."""
        self._finish_adding() if self._source is None else self.finish()
        target = shard if overwrite and gradient.dtype == shard.dtype else self._arrival(gradient)
        self._copied = copied = host_copies().to_host(target, gradient, is_kept=True)
        self._source = None if copied.query() else gradient

        def add() -> None:
            copied.synchronize()
            ops_for(shard.device).accumulate(shard, [target], overwrite)

        if target is not shard:
            try:
                self._adding = adding_thread(os.getpid()).submit(add)
            except RuntimeError:  # The script has ended, and this rank only serves its peers.
                add()

    def release_source(self) -> None:
        """Give the gradient's memory back to the training stream, which must be current."""
        if self._source is not None and self._copied is not None:
            self._copied.wait()
            self._source = None

    def finish(self) -> None:
        """Block until the shard holds all that was started."""
        self._finish_adding()
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = self._source = None

    def _finish_adding(self) -> None:
        if (adding := self._adding) is not None:
            adding.result()
            self._adding = None

    def _arrival(self, like: torch.Tensor) -> torch.Tensor:
        if self.arrival is None or self.arrival.dtype != like.dtype:
            with torch.inference_mode(False):
                self.arrival = get_accelerator().empty_host(len(like), like.dtype, self._is_pinned)
        return self.arrival


@functools.cache
def adding_thread(pid: int) -> ThreadPoolExecutor:
    """That of this process, since a forked child lacks its parent's."""
    accelerator, thread = get_accelerator(), ThreadPoolExecutor(1, "zerocore-offload")
    thread.submit(accelerator.set_device, accelerator.current_device())
    return thread
