"""Processes that run one function after another, and that can be stopped wherever they hang."""

import contextlib
import faulthandler
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import zerocore

_OUTPUT_KEPT = 8000  # Characters, for all ranks together.
_LAST_WORDS_SECONDS = 2


class RankError(Exception):
    """A process raised or died. `kinds` names the exception's class and its bases."""

    def __init__(self, summary: str, kinds: Sequence[str] = ()) -> None:
        super().__init__(summary, kinds)
        self.summary, self.kinds = summary, kinds


class Processes:
    """Each writes its output to a file in `folder`."""

    def __init__(self, count: int, folder: Path) -> None:
        context = _context()
        self._logs = [folder / f"rank{rank}.log" for rank in range(count)]
        self._processes: dict[Connection, Any] = {}
        for log in self._logs:
            ours, theirs = context.Pipe()
            self._processes[ours] = context.Process(target=_serve, args=(theirs, log))
            self._processes[ours].start()
            theirs.close()

    def run(self, function: Callable, arguments: Sequence[Any], deadline: float) -> Iterator[Any]:
        """Call `function` on each rank with its argument, and pass on what it yields on the first.

        Raises RankError or TimeoutError, after which the processes can only be closed.
        """
        busy = list(self._processes)
        first = busy[0]
        for connection, argument, log in zip(busy, arguments, self._logs, strict=True):
            log.write_text("")
            with contextlib.suppress(ConnectionError):  # Receiving reports it.
                connection.send((function, argument))
        while busy:
            if not (ready := wait(busy, deadline - time.monotonic())):
                raise TimeoutError
            message = self._receive(ready[0])
            if isinstance(message, RankError):
                raise message
            if message is None:
                busy.remove(ready[0])
            elif ready[0] is first:
                yield message

    def close(self) -> str:
        """End the processes and their children. Returns the last call's output."""
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.join(_LAST_WORDS_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # It may not have had a group yet.
            process.join()
        kept = _OUTPUT_KEPT // len(self._logs)
        tails = {log.stem: log.read_text(errors="replace")[-kept:].strip() for log in self._logs}
        return "\n".join(f"--- {rank}\n{tail}" for rank, tail in tails.items() if tail)

    def _receive(self, connection: Connection) -> Any:
        try:
            return connection.recv()
        except (EOFError, ConnectionError):
            process = self._processes[connection]
            process.join(_LAST_WORDS_SECONDS)
            return RankError(f"a process ended with status {process.exitcode}")


def _context() -> Any:
    if zerocore.get_accelerator().name != "cpu":
        return multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    # Imports are most of a rehearsal's time, so its processes inherit them.
    for name in ("torch._dynamo", "zerocore.engine.initialize"):
        importlib.import_module(name)
    return multiprocessing.get_context("fork")


def _serve(connection: Connection, log: Path) -> None:
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("a", buffering=1) as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        sys.stdout = sys.stderr = output
        faulthandler.enable()
        zerocore.utils.logger.setLevel(logging.ERROR)
        while True:
            function, argument = connection.recv()
            faulthandler.register(signal.SIGTERM, chain=True)  # Shows where it hangs.
            outcome = _call(function, argument, connection)
            faulthandler.unregister(signal.SIGTERM)
            connection.send(outcome)


def _call(function: Callable, argument: Any, connection: Connection) -> RankError | None:
    try:
        for item in function(argument) or ():
            connection.send(item)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        kinds = [kind.__name__ for kind in type(error).__mro__]
        first_line = str(error).strip().partition("\n")[0]
        return RankError(f"{kinds[0]}: {first_line}", kinds)
    return None


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)
