"""Leave no process behind, however the launcher ends.

Note [Front and supervisor]
SIGKILL cannot be caught, so the launcher is two processes that clean up after each other. The
front is the one the user started; it only waits and passes signals on. Its child, the supervisor,
does the work. Each adopts orphaned descendants, so even a daemon that a rank started is found.

Ranks join the front's process group, where the terminal's input, Ctrl-C and Ctrl-Z reach them. The
supervisor has a group of its own, so that it outlives a SIGKILL sent to the whole of the front's.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

import psutil

from zerocore.errors import ZerocoreError
from zerocore.launcher.failure import exit_status, signal_name
from zerocore.log import logger

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Enough for srun or mpirun to cancel their tasks, and for helpers to remove shared memory.
_SWEEP_GRACE_SECONDS = 2.0


def run_guarded(work: Callable[[], int]) -> int:
    """Run `work` in the supervisor and return its status. See Note [Front and supervisor]."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    front_gone, front_alive = os.pipe()
    sys.stdout.flush()
    supervisor = os.fork()
    if supervisor == 0:
        os.close(front_alive)
        _be_supervisor(work, front_gone)

    def pass_on(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(supervisor, number)

    for number in stop_signals():
        signal.signal(number, pass_on)
    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    end_descendants()
    if code < 0 and -code not in stop_signals():
        logger.error("The launcher's supervisor was killed by %s.", signal_name(-code))
    return exit_status(code)


def stop_signals() -> list[signal.Signals]:
    """The signals that end a job, less any that `nohup` or a shell has set to be ignored."""
    candidates = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    return [number for number in candidates if signal.getsignal(number) != signal.SIG_IGN]


def front_process_group() -> int:
    return os.getpgid(os.getppid())


def prepare_child() -> None:
    """Call between fork and exec. The child then dies even if front and supervisor die at once."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTTOU, signal.SIG_DFL)


def end_descendants() -> None:
    """Send TERM to every descendant, then KILL until none is left."""
    number = signal.SIGTERM
    while True:
        signalled = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.send_signal(number)
                    signalled.append(process)
        if not signalled:
            return
        _, alive = psutil.wait_procs(signalled, timeout=_SWEEP_GRACE_SECONDS)
        if number == signal.SIGKILL and len(alive) == len(signalled):
            return  # They are stuck in the kernel, and die when they leave it.
        number = signal.SIGKILL


def _be_supervisor(work: Callable[[], int], front_gone: int) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to the terminal from there.
        if signal.SIGINT in stop_signals():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        threading.Thread(target=_end_with_front, args=(front_gone,), daemon=True).start()
        status = work()
        sys.stdout.flush()
    except ZerocoreError as error:
        logger.error("%s", error)
        status = 2
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            end_descendants()
        finally:
            os._exit(status)


def _end_with_front(front_gone: int) -> None:
    os.read(front_gone, 1)
    logger.disabled = True  # The ranks that end now have not failed.
    end_descendants()
    os._exit(1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
