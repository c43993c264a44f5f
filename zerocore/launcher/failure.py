"""Which of several failures came first, and how to describe it."""

import json
import re
import signal
import textwrap
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum

TRACEBACK_HEADER = "Traceback (most recent call last):"

# What zerocore and torch.distributed raise in a rank whose peer has gone.
_LOST_PEER = re.compile(
    r"RankLostError|Dist(Network|Store)Error|gloo/transport|Connection closed by peer"
    r"|ncclRemoteError|remote process exited|Watchdog caught collective operation timeout"
)
# torch's `[rank3]: ` at the start of a line, and colours.
_DECORATION = re.compile(r"^\[rank\d+\]: ?|\x1b\[[0-9;]*[A-Za-z]", re.MULTILINE)
_NOT_FATAL = ("Exception ignored", "Exception in thread")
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
    BYSTANDER = 3  # It was told to stop.


@dataclass(frozen=True)
class Failure:
    blame: Blame
    summary: str
    status: int = 1  # For the launcher to exit with.
    moment: float = field(default_factory=time.monotonic)
    is_final: bool = False  # Whether no restart may follow.
    is_node_lost: bool = False


def encode_outcome(failure: Failure | None) -> str:
    """One line for another host. It holds an age, since the hosts' clocks need not agree."""
    if failure is None:
        return "null"
    age = time.monotonic() - failure.moment
    return json.dumps([failure.blame, failure.summary, failure.status, age, failure.is_final])


def decode_outcome(text: str | bytes) -> Failure | None:
    if (fields := json.loads(text)) is None:
        return None
    blame, summary, status, age, is_final = fields
    return Failure(Blame(blame), summary, status, time.monotonic() - age, is_final)


def first_failure(failures: Iterable[Failure]) -> Failure | None:
    """Time alone would mislead: peers often notice a dying rank, and exit, before it does."""
    if not (known := list(failures)):
        return None
    return replace(
        min(known, key=lambda failure: (failure.blame, failure.moment)),
        is_final=any(failure.is_final for failure in known),
        is_node_lost=any(failure.is_node_lost for failure in known),
    )


def blame_for(output: str, stopped: bool) -> Blame:
    # Past the start of the exception come warnings from shutdown, when the peers may be gone.
    if _LOST_PEER.search("\n".join(_exception_lines(output)[:2]) or output):
        return Blame.LOST_PEER
    return Blame.SUSPECT if stopped else Blame.OWN


def last_words(output: str, from_traceback: bool) -> str:
    """The end of a process's standard error: from its last traceback, or else a few lines."""
    # A progress bar redraws its line after each carriage return.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in output.rstrip().split("\n")]
    lines = [_DECORATION.sub("", line) for line in lines]
    starts = [index for index, line in enumerate(lines) if TRACEBACK_HEADER in line]
    # Destructors, exit handlers and threads print tracebacks after the one that mattered.
    fatal = [i for i in starts if not (i and lines[i - 1].startswith(_NOT_FATAL))] or starts
    if from_traceback and fatal:
        return "\n".join([TRACEBACK_HEADER, *lines[fatal[-1] + 1 :]])
    return "\n".join(lines[-_LINES_WITHOUT_TRACEBACK:])


def summarize(name: str, code: int | None, output: str) -> str:
    """The text that ends the launcher's output. `code` is None if the process had to be stopped."""
    if code is None:
        ending = "and did not exit"
    else:
        ending = f"killed by {signal_name(-code)}" if code < 0 else f"with exit code {code}"
    verdict = f"First failure: {name}, {ending}"
    if code in (-signal.SIGKILL, exit_status(-signal.SIGKILL)):
        verdict += f". {_MEMORY_HINT}"
    else:
        exception = _exception_lines(output)
        verdict += f": {exception[0]}" if exception else "."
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


def _exception_lines(output: str) -> list[str]:
    """The lines from the exception's name onwards, without frames."""
    lines = output.splitlines()
    if lines[:1] == [TRACEBACK_HEADER]:
        unindented = (line.removeprefix("  | ") for line in lines[1:])  # As in exception groups.
        return [line for line in unindented if line[:1].strip()]
    # A syntax error has no header.
    return [line for line in lines[-1:] if re.match(r"[\w.]*(Error|Exception): ", line)]
