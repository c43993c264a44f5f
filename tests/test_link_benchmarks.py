"""The link benchmarks: their link is really slow, and a tiny run works."""

import runpy
import socket
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.links.namespaces import Network, NoNamespacesError
from tests.launcher.forked import run_forked

RUN = Path(__file__).parents[1] / "benchmarks/links/run.py"
TINY = ["--width=16", "--depth=1", "--vocabulary=16", "--context=4", "--tokens=4", "--turns=1"]


def network(relayed):
    try:
        return closing(Network(2, relayed))
    except NoNamespacesError as error:
        pytest.skip(str(error))


def answer(size):
    with socket.create_server(("", 5000)) as server, server.accept()[0] as connection:
        connection.sendall(b"!")
        assert len(connection.recv(size, socket.MSG_WAITALL)) == size
        connection.sendall(b"!")


def time_an_answer(address, size):
    while (connection := socket.socket()).connect_ex((address, 5000)):
        connection.close()
    with connection:
        connection.recv(1)
        started = time.monotonic()
        connection.sendall(bytes(size))
        assert connection.recv(1)
        return time.monotonic() - started


@pytest.mark.parametrize("relayed", [False, True], ids=["paced", "delayed"])
def test_the_link_is_slow_and_leaves_nothing(relayed):
    before = set(psutil.Process().children())
    with network(relayed) as link:
        started = set(psutil.Process().children()) - before
        if relayed:
            link.delay(0.05)
        else:
            link.pace(5e6)
        (near, far), size = link.hosts, 1 if relayed else 600_000
        _, seconds = run_forked((far, answer, size), (near, time_an_answer, far.address, size))
    assert seconds >= 0.1
    assert started and not any(process.is_running() for process in started)


def test_a_tiny_run_reaches_one_loss(monkeypatch, capsys):
    with network(relayed=False):
        pass
    monkeypatch.setattr(sys, "argv", [str(RUN), "thin", "--stages=3", *TINY])
    monkeypatch.syspath_prepend(RUN.parent)
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    monkeypatch.setattr("multiprocessing.set_forkserver_preload", lambda _: None)  # Keep ours.
    runpy.run_path(str(RUN), run_name="__main__")

    lines = capsys.readouterr().out.splitlines()
    rows = {row[0]: row for line in lines if len(row := line.strip("| ").split(" | ")) == 5}
    alone, ours, fsdp = (float(rows[name][4]) for name in list(rows)[1:])
    assert list(rows)[1:] == ["computing alone", "zerocore 3", "FSDP2 3"]
    assert abs(ours - fsdp) < (alone - ours) / 100
    assert "the limit" in lines[-1]
