"""Which of several failures came first, and how to describe it."""

import re
import signal
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

TRACEBACK_HEADER = "Traceback (most recent call last):"

# What zerocore and torch.distributed raise in a rank whose peer has gone.
_LOST_PEER = re.compile(
    r"RankLostError|Dist(Network|Store)Error|gloo/transport|Connection closed by peer"
    r"|ncclRemoteError|remote process exited|Watchdog caught collective operation timeout"
)
# torch's `[rank3]: ` at the start of a line, and colours.
_DECORATION = re.compile(r"^\[rank\d+\]: ?|\x1b\[[0-9;]*[A-Za-z]", re.MULTILINE)
_LINES_WITHOUT_TRACEBACK = 10
_MEMORY_HINT = (
    "SIGKILL most often means that the host ran out of memory (see `dmesg`). "
    "Try a smaller micro-batch, a higher ZeRO stage or fewer ranks on each node."
)


class Blame(IntEnum):
    """How surely a failure is the cause of the others. Lower is surer."""

    OWN = 0  # It ended by itself, for a reason of its own.
    SUSPECT = 1  # It had just printed a traceback of its own, but had to be stopped.
    LOST_PEER = 2  # It failed because another had.


@dataclass(frozen=True)
class Failure:
    blame: Blame
    time: float  # By `time.monotonic()` of the process that holds this record.
    status: int  # For the launcher to exit with.
    summary: str


def first_failure(failures: Iterable[Failure]) -> Failure | None:
    """Time alone would mislead: peers often notice a dying rank, and exit, before it does."""
    return min(failures, key=lambda failure: (failure.blame, failure.time), default=None)


def blame_for(output: str, stopped: bool) -> Blame:
    # Indented lines are the frames, whose source text proves nothing.
    messages = [line for line in output.splitlines() if not line.startswith("  ")]
    if any(_LOST_PEER.search(line) for line in messages):
        return Blame.LOST_PEER
    return Blame.SUSPECT if stopped else Blame.OWN


def last_words(output: str, from_traceback: bool) -> str:
    """The end of a process's standard error: from its last traceback, or else a few lines."""
    # A progress bar redraws its line after each carriage return.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in output.rstrip().split("\n")]
    lines = [_DECORATION.sub("", line) for line in lines]
    starts = [index for index, line in enumerate(lines) if TRACEBACK_HEADER in line]
    if from_traceback and starts:
        return "\n".join([TRACEBACK_HEADER, *lines[starts[-1] + 1 :]])
    return "\n".join(lines[-_LINES_WITHOUT_TRACEBACK:])


def summarize(name: str, code: int | None, output: str) -> str:
    """The text that ends the launcher's output. `code` is None if the process had to be stopped."""
    if code is None:
        ending = "and did not exit"
    else:
        ending = f"killed by {signal_name(-code)}" if code < 0 else f"with exit code {code}"
    verdict = f"First failure: {name}, {ending}"
    exception = _exception_line(output)
    verdict += f": {exception}" if exception else "."
    if code in (-signal.SIGKILL, exit_status(-signal.SIGKILL)):
        verdict += f" {_MEMORY_HINT}"
    if not output:
        return verdict
    return f"The last output of {name}:\n{textwrap.indent(output, '    ')}\n{verdict}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_status(code: int) -> int:
    """A process's return code as a shell reports it."""
    return 128 - code if code < 0 else code


def _exception_line(output: str) -> str | None:
    lines = output.splitlines()
    if lines[:1] == [TRACEBACK_HEADER]:
        unindented = (line.removeprefix("  | ") for line in lines[1:])  # As in exception groups.
        return next((line for line in unindented if line[:1].strip()), None)
    # A syntax error has no header.
    return lines[-1] if lines and re.match(r"[\w.]*(Error|Exception): ", lines[-1]) else None
