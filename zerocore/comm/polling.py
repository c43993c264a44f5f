"""Threads that poll torch.distributed's store, and that stop before the first rank closes it."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from zerocore.accelerator import get_accelerator

_CLOSING, _LEFT = "closing", "left"
_MOST_REQUESTS = 250  # Of all ranks together, in a second.
_EXIT_PATIENCE_SECONDS = 1.0


class Pollers:
    """Those of one job. torch prints a stack trace for each request to a store that has gone."""

    def __init__(self, world: Any) -> None:
        self._world, self._pid = world, os.getpid()
        self._rank, self._size = world.rank(), world.size()
        self._device = get_accelerator().current_device()
        #: A connection of its own, since the script's is locked while that waits for a key.
        self.store: Any = dist.PrefixStore("zerocore/polling", world.get_group_store().clone())
        self.period = max(1.0, self._size / _MOST_REQUESTS)
        self._is_over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._watcher = threading.Thread(target=self._watch, name="zerocore-pollers", daemon=True)
        self._watcher.start()
        atexit.register(self._end)

    def start(self, name: str, poll: Callable[[], float]) -> None:
        """Call `poll` again and again in a thread. It returns the seconds until the next call."""
        thread = threading.Thread(target=self._run, args=(poll,), name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def _run(self, poll: Callable[[], float]) -> None:
        get_accelerator().set_device(self._device)
        pause = 0.0
        with suppress(RuntimeError):  # The store or a rank has gone, which the script will be told.
            while not self._is_over.wait(pause) and dist.group.WORLD is self._world:
                pause = poll()

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._is_over.wait(self.period) and dist.group.WORLD is self._world:
                if self.store.add(_CLOSING, 0):
                    break
            self._is_over.set()
            deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
            self.store.add(_LEFT, 1)
        self._is_over.set()

    def _end(self) -> None:
        """A thread that is inside the store when the interpreter ends would abort the process."""
        if os.getpid() != self._pid:
            return
        self._is_over.set()
        self._watcher.join(2 * _EXIT_PATIENCE_SECONDS)
        has_crashed = hasattr(sys, "last_value")
        if self._rank == 0 and not has_crashed and not self._watcher.is_alive():
            deadline = time.monotonic() + self.period + _EXIT_PATIENCE_SECONDS
            with suppress(RuntimeError):
                self.store.add(_CLOSING, 1)
                while self.store.add(_LEFT, 0) < self._size and time.monotonic() < deadline:
                    time.sleep(0.01)
