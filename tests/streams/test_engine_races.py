"""The engine has no race on a simulated GPU, and would have one without any of its waits."""

import ast
import re
from pathlib import Path

import pytest

from tests.streams import races
from tests.streams.accelerator import PACKAGE
from tests.streams.races import RaceError, Site
from tests.streams.scenarios import SCENARIOS

WAIT = re.compile(r"synchronize|wait|wait_\w+|record_stream|result")
# What WAIT finds today. A wait that is renamed goes missing here, unless WAIT follows it.
WAIT_NAMES = {
    "record_stream",
    "result",
    "synchronize",
    "wait",
    "wait_for_bucket",
    "wait_for_downloads",
    "wait_for_result",
    "wait_for_unshard",
    "wait_for_uploads",
    "wait_for_worker",
    "wait_for_write_back",
    "wait_stream",
}
# Calls with such a name that guard no tensor of a GPU rank, by file and the start of their text.
NOT_FOR_TENSORS = {
    "launcher/": "",  # Processes.
    "comm/channel.py": "work.wait",  # Messages between hosts.
    "comm/polling.py": "self._is_over",  # A pause.
    "zero/grads/stand_in.py": "",  # A collective of the script's own.
    "comm/gloo.py": "work.wait",  # CPU ranks only.
    "comm/gloo_setup.py": "",  # The store, and greetings between hosts.
    "checkpoint/background.py": ("self._has_ended", "handle.wait"),  # Files.
    "checkpoint/checkpointer.py": "save.wait",  # Files.
    "optim/zenflow/worker.py": "thread.submit",  # Setting up a thread.
    "zero/grads/shard.py": "self.wait_for_downloads",  # It bounds the host's memory.
    "optim/zenflow/optimizer.py": "worker.wait([worker.last",  # It bounds the device's.
    "zero/disk/file.py": "",  # The disk's threads, whose buffers it hands over in program order.
    "zero/disk/gradients.py": "self.wait_for_downloads",  # Else the last gradient is dropped.
    "engine/compilation.py": "",  # It restores the blocks' calls.
    "zero/overlap.py": ("each.wait", "get_accelerator().synchronize"),  # A fork, and the exit.
    "phases.py": "self._marks",  # Timings, as are the next three.
    "comm/traffic.py": "",
    "compat/timers.py": "",
    "engine/report/flops.py": "",
}


def waits_in_source():
    """Every method call with the name of a wait. The glob does not follow the two symlinks."""
    for path in sorted(Path(PACKAGE).rglob("*.py")):
        file = str(path).removeprefix(PACKAGE)
        excused = next((v for start, v in NOT_FOR_TENSORS.items() if file.startswith(start)), ())
        for node in ast.walk(ast.parse(path.read_text())):
            is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            is_wait = is_method and WAIT.fullmatch(node.func.attr)
            if is_wait and not ast.unparse(node).startswith(excused):
                yield Site(file, node.func.end_lineno, node.func.attr)


def has_race(trace, without=None):
    try:
        races.check(trace, without)
    except RaceError:
        return True
    return False


def test_no_wait_has_dropped_out_by_a_new_name():
    assert {site.callee for site in waits_in_source()} == WAIT_NAMES


@pytest.mark.parametrize("name", SCENARIOS)
def test_there_is_no_race(traces, name):
    assert traces(name)
    for trace in traces(name):
        races.check(trace)


@pytest.mark.parametrize("site", list(waits_in_source()), ids=str)
def test_removing_a_wait_makes_one(traces, site):
    for trace in (trace for name in SCENARIOS for trace in traces(name)):
        is_reached = any(site in getattr(entry, "sites", ()) for entry in trace)
        if is_reached and has_race(trace, without=site) and not has_race(trace):
            return
    pytest.fail(f"No scenario needs {site}. Add one that does, or remove the wait.")
