"""Carry a node's outcome back through ssh, srun or mpirun, as a marked line of standard error."""

import contextlib
import dataclasses
import sys
from typing import Any

from zerocore.launcher.child import Child
from zerocore.launcher.failure import Blame, Failure, decode_outcome, encode_outcome, last_words
from zerocore.launcher.relay import Relay

_MARK = "\x1ezerocore outcome: "


def send_outcome(failure: Failure | None) -> int:
    """Returns the status for this node's launcher to exit with."""
    with contextlib.suppress(OSError):
        print(_MARK + encode_outcome(failure), file=sys.stderr, flush=True)
    return failure.status if failure else 0


class OutcomeRelay(Relay):
    """Takes the marked line out of the output."""

    def __init__(self, destination: int) -> None:
        super().__init__(destination)
        self.outcomes: list[Failure | None] = []
        self._held = b""

    def _receive(self, chunk: bytes) -> None:
        mark = _MARK.encode()
        text, self._held = self._held + chunk, b""
        before, found, rest = text.partition(mark)
        line, complete, after = rest.partition(b"\n")
        if complete:
            with contextlib.suppress(ValueError):  # Cut by another node's output.
                self.outcomes.append(decode_outcome(line))
            text = before + after
        elif found:
            text, self._held = before, mark + rest
        elif (start := text.rfind(mark[:1])) >= 0 and mark.startswith(text[start:]):
            text, self._held = text[:start], text[start:]
        super()._receive(text)


class RemoteChild(Child):
    """A process whose far end is a launcher, which says how its ranks ended."""

    def __init__(self, name: str, command: list[str], **popen_options: Any) -> None:
        relay = OutcomeRelay(2)
        self._outcomes = relay.outcomes
        super().__init__(name, command, relay, **popen_options)

    def failure(self) -> Failure | None:
        if not self.is_finished():
            return None
        if self._outcomes:
            return self._outcomes[0]
        # With no report, the last line is most likely the complaint of ssh or of the shell.
        summary = f"First failure: {self.name} ended without a report from its ranks."
        output = last_words(self.relay.tail.decode(errors="replace"), from_traceback=False)
        if lines := [line for line in output.splitlines() if line.strip("- ")]:
            summary += f" Its last line: {lines[-1]}"
        own = super().failure() or Failure(Blame.OWN, summary)
        blame = Blame.SUSPECT if self.stopped else Blame.OWN
        return dataclasses.replace(own, blame=blame, summary=summary, is_node_lost=True)
